//! Finds a file's format from its content.

use std::sync::Arc;

use crate::formats::{Format, graph, package, safetensors, state_file, v1};
use crate::io::{Compression, GZIP_MAGIC, Source, Stream, foreign};
use crate::records::tfrecord;
use crate::table::{self, Table};
use crate::{Cause, Error, Result};

/// Enough to get past a function library that comes before a graph's first node.
const HEAD_BYTES: u64 = 64 << 10;
/// Less than for records, since a decoded header can be fifty times the size of its bytes.
const ALWAYS_INFLATED_BYTES: u64 = 8 << 20;

pub enum Kind {
    /// For V2, the index.
    Tensors(Format),
    State,
}

/// The source itself or, if it is a gzipped tensor file, its inflated bytes.
pub fn unpacked(source: &Arc<Source>) -> Result<Arc<Source>> {
    // A package starts with a tensor's bytes, which may be anything.
    let is_gzip = source.head(3)? == GZIP_MAGIC && package::Directory::find(source)?.is_none();
    if !is_gzip {
        return Ok(source.clone());
    }
    let mut stream = Stream::new(source, Some(Compression::Gzip))?;
    if stream.peek(12).is_ok_and(tfrecord::starts_like_records) {
        return Err(records_not_tensors());
    }
    if let Some(kind) = stream.peek(foreign::HEAD_BYTES).ok().and_then(foreign::identify) {
        return Err(kind.refusal("a tensor file, once unzipped"));
    }
    Ok(Compression::Gzip.inflated(source, ALWAYS_INFLATED_BYTES))
}

/// Formats that end in a signature are tried first, since their first bytes can be anything.
pub fn detect(source: &Arc<Source>) -> Result<Kind> {
    if table::has_magic(source)? {
        let header = Table::open(source.clone())?.get(b"")?;
        let header = header.ok_or_else(|| err!(Format, "the file is a sorted table, but no checkpoint"))?;
        return Ok(Kind::Tensors(if v1::is_header(&header) { Format::V1 } else { Format::V2 }));
    }
    if package::Directory::find(source)?.is_some() {
        return Ok(Kind::Tensors(Format::Package));
    }
    let head = source.head(HEAD_BYTES)?;
    if safetensors::starts_like_safetensors(&head) {
        return Ok(Kind::Tensors(Format::Safetensors));
    }
    if graph::starts_like_graph(&head) {
        return Ok(Kind::Tensors(Format::Graph));
    }
    if state_file::starts_like_state(&head) {
        return Ok(Kind::State);
    }
    Err(refusal(source, &head))
}

fn refusal(source: &Source, head: &[u8]) -> Error {
    if let Some(kind) = source.foreign_kind() {
        return kind.refusal("a tensor file");
    }
    if tfrecord::starts_like_records(head) {
        return records_not_tensors();
    }
    // A table starts with the entry of the empty key: two zeros, a length, and the header's first tag.
    let mut rest = head.strip_prefix(&[0, 0]).unwrap_or_default();
    if crate::encoding::varint::take(&mut rest).is_some_and(|len| len > 0)
        && matches!(rest, [0x08 | 0x0a, 1..=255, ..])
    {
        return err!(
            DataLoss,
            "the checkpoint has no footer: it is cut short (an unfinished download?) or damaged"
        )
        .because(Cause::CutShort);
    }
    match source.path().extension().and_then(|suffix| suffix.to_str()) {
        Some("pbmm") => {
            err!(DataLoss, "no package directory: the file is cut short (an unfinished download?) or damaged")
                .because(Cause::CutShort)
        }
        _ => err!(Format, "not a checkpoint, package, frozen graph or safetensors file"),
    }
}

fn records_not_tensors() -> Error {
    err!(Format, "not a tensor file: the file holds TFRecords, which TFRecords and the records command read")
        .because(Cause::HoldsRecords)
}
