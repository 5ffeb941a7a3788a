//! Turns a package's directory into a catalog.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use prost::Message;

use super::{ANNOTATION_VERSION, GRAPH, MAGIC, MAX_DIRECTORY_BYTES, PREFIX};
use crate::catalog::{Catalog, Entry, Stored, name_from_bytes};
use crate::encoding::{crc, wire};
use crate::formats::graph;
use crate::io::{ReadAt, Source};
use crate::proto::PackageDirectory;
use crate::tensor::{DType, shape_from_proto};
use crate::{Cause, Context, Kind, Result};

/// From the seal's magic to the end of the file: magic, a 3-byte tag, the checksum, the offset.
const SEAL_TAIL: u64 = 8 + 3 + 4 + 8;

pub struct Directory {
    message: PackageDirectory,
    offset: u64,
    is_sealed: bool,
}

impl Directory {
    /// Nothing, if the file does not end as a package does. An error, if it is a damaged one of ours.
    pub fn find(source: &Source) -> Result<Option<Self>> {
        let (handle, size) = (source.handle()?, source.size()?);
        let Some(end) = size.checked_sub(8) else { return Ok(None) };
        let trailer = handle.read_array(end)?;
        let offset = u64::from_le_bytes(trailer);
        let is_sealed = size >= SEAL_TAIL && handle.read_array(size - SEAL_TAIL)? == MAGIC;
        let is_placed = offset < end && end - offset <= MAX_DIRECTORY_BYTES;
        ensure!(is_placed || !is_sealed, DataLoss, "the directory's offset {offset} is damaged");
        if !is_placed || !is_sealed && handle.read_array(offset)? != [0x0a] {
            return Ok(None);
        }

        let bytes = handle.read(offset..end)?;
        // An element is large once decoded, so there may be no more of them than have room for a name.
        if wire::repeated(&bytes, 1).count() * PREFIX.len() > bytes.len() {
            ensure!(!is_sealed, DataLoss, "the directory is damaged");
            return Ok(None);
        }
        if is_sealed {
            let (covered, masked) =
                bytes.split_last_chunk().ok_or_else(|| err!(DataLoss, "the directory is cut"))?;
            crc::expect(u32::from_le_bytes(*masked), crc::extend(crc::of(covered), &trailer))
                .at(|| "directory")?;
            let message = PackageDirectory::decode(&*bytes)?;
            let version = message.annotation_version;
            ensure!(
                version <= ANNOTATION_VERSION,
                Unimplemented,
                "annotation version {version} needs a newer release"
            );
            return Ok(Some(Self { message, offset, is_sealed }));
        }
        let Ok(message) = PackageDirectory::decode(&*bytes) else { return Ok(None) };
        let was_sealed =
            message.annotation_version != 0 || message.elements.iter().any(|at| at.annotation.is_some());
        ensure!(!was_sealed, DataLoss, "the directory's seal is damaged");
        let is_package = message.elements.iter().any(|element| element.name.starts_with(PREFIX));
        Ok(is_package.then_some(Self { message, offset, is_sealed }))
    }
}

pub fn read(source: &Arc<Source>) -> Result<Catalog> {
    let directory = Directory::find(source)?;
    let directory = directory.ok_or_else(|| {
        err!(DataLoss, "no package directory: the file is cut short or damaged").because(Cause::CutShort)
    })?;
    let listed = &directory.message.elements;
    // Before TensorFlow 1.14 a region simply ran up to the next.
    let has_lengths = directory.is_sealed || listed.iter().any(|element| element.length > 0);
    let limits = listed.iter().skip(1).map(|next| next.offset).chain([directory.offset]);

    let (mut elements, mut entries, mut untyped) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (element, limit) in listed.iter().zip(limits) {
        let name = name_from_bytes(element.name.strip_prefix(PREFIX).unwrap_or(&element.name).as_bytes())?;
        let range =
            element.offset..if has_lengths { element.offset.saturating_add(element.length) } else { limit };
        let fits = range.start < limit && range.end <= limit && limit <= directory.offset;
        ensure!(fits, DataLoss, "element {name:?} at bytes {range:?} runs into what follows at {limit}");
        let annotation = element.annotation.as_ref();
        let stored = Stored::plain(source, range, annotation.map(|annotation| annotation.masked_crc));
        let true_name = name_from_bytes(annotation.map_or(&name, |annotation| &annotation.name).as_bytes())?;
        if let Some(annotation) = annotation.filter(|annotation| annotation.dtype != 0) {
            let dtype = DType::from_number(annotation.dtype);
            let shape = shape_from_proto(annotation.shape.as_ref(), dtype).in_tensor(&true_name)?;
            entries.push(Entry::whole(true_name, dtype, shape, stored.clone()));
        } else {
            untyped.push((name.clone(), true_name, stored.clone()));
        }
        ensure!(elements.insert(name.clone(), stored).is_none(), DataLoss, "two elements are named {name:?}");
    }

    let (mut graph, mut gaps, mut claimed) = (None, Vec::new(), HashSet::new());
    if let Some((.., stored)) = untyped.iter().find(|(name, ..)| name == GRAPH) {
        match graph::constants(stored, &elements).at(|| "its graph").in_file(source.path()) {
            Ok((constants, used)) => {
                entries.extend(constants);
                claimed.extend(used.into_iter().chain([GRAPH.to_owned()]));
                graph = Some(stored.clone());
            }
            // These are the very bytes that were added, so they are no graph rather than a damaged one.
            Err(error)
                if error.kind == Kind::DataLoss
                    && stored.checksum.is_some()
                    && stored.pending().is_none() => {}
            Err(error) if error.is_about_content() => {
                claimed.extend(untyped.iter().map(|(name, ..)| name.clone()));
                gaps.push(error);
            }
            Err(error) => return Err(error),
        }
    }
    let plain = untyped.into_iter().filter(|(name, ..)| !claimed.contains(name));
    entries.extend(
        plain.map(|(_, name, stored)| Entry::whole(name, DType::UINT8, [stored.size()][..].into(), stored)),
    );
    // Where names clash, an annotation goes before the graph, and the graph before plain bytes.
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.name.clone()));

    let mut catalog = Catalog::new(entries)?;
    (catalog.elements, catalog.graph, catalog.gaps) = (elements, graph, gaps);
    Ok(catalog)
}
