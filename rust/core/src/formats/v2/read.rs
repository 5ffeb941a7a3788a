//! Turns a bundle's index into a catalog.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use super::index::{is_slice_key, read_header};
use crate::catalog::{Catalog, Encoding, Entry, Piece, Place, Stored, name_from_bytes};
use crate::formats::slices;
use crate::io::Source;
use crate::proto::{self, BundleEntry};
use crate::table::Table;
use crate::tensor::{DType, shape_from_proto};
use crate::{Context, Result};

/// `shards` gives the data files, once the index has said how many there are.
pub fn read(index: &Arc<Source>, shards: impl FnOnce(u32) -> Result<Vec<Arc<Source>>>) -> Result<Catalog> {
    let parse = || {
        let table = Table::open(index.clone())?;
        let header = read_header(&table)?;
        let (shards, big_endian) = (shards(header.shard_count as u32)?, header.byte_order == 1);
        let mut parser = Parser { shards, big_endian, slices: HashMap::new(), extents: Vec::new() };
        let (mut entries, mut message) = (Vec::new(), BundleEntry::default());
        table.for_each(|key, value| {
            if is_slice_key(key) {
                parser.slices.insert(key.to_vec(), BundleEntry::decode(value)?);
            } else if !key.is_empty() {
                // Most entries reuse the last one's list of dimensions.
                let mut dims = message.shape.take().unwrap_or_default().dims;
                dims.clear();
                message = BundleEntry {
                    shape: Some(proto::Shape { dims, unknown_rank: false }),
                    ..Default::default()
                };
                message.merge(value)?;
                entries.push(
                    parser
                        .entry(key, &message)
                        .map_err(|error| error.in_tensor(&key.escape_ascii().to_string()))?,
                );
            }
            Ok(())
        })?;
        parser.require_disjoint()?;
        Catalog::new(entries)
    };
    parse().in_file(index.path())
}

struct Parser {
    shards: Vec<Arc<Source>>,
    big_endian: bool,
    /// Slice keys sort before every name, so they are all here before their tensors come.
    slices: HashMap<Vec<u8>, BundleEntry>,
    /// The shard, start and end of each piece.
    extents: Vec<(i32, u64, u64)>,
}

impl Parser {
    fn entry(&mut self, key: &[u8], message: &BundleEntry) -> Result<Entry> {
        let (name, dtype) = (name_from_bytes(key)?, DType::from_number(message.dtype));
        let shape = shape_from_proto(message.shape.as_ref(), dtype)?;
        if message.slices.is_empty() {
            return Ok(Entry::whole(name, dtype, shape, self.stored(message, dtype)?));
        }
        let mut entry = Entry::new(name, dtype, shape);
        for slice in &message.slices {
            match self.piece(key, slice, &entry) {
                Ok(piece) => entry.pieces.push(piece),
                Err(error) => {
                    entry.spoil(error);
                    break;
                }
            }
        }
        Ok(entry)
    }

    fn piece(&mut self, name: &[u8], slice: &proto::Slice, entry: &Entry) -> Result<Piece> {
        let region = slices::to_region(slice, &entry.shape)?;
        let message = self.slices.remove(&slices::key(name, slice));
        let message =
            message.ok_or_else(|| err!(DataLoss, "slice {region} is listed twice, or has no data"))?;
        let shape = shape_from_proto(message.shape.as_ref(), entry.dtype)?;
        let agrees = DType::from_number(message.dtype) == entry.dtype && region.is_whole(&shape);
        ensure!(agrees, DataLoss, "slice {region} is stored with another dtype or shape");
        Ok(Piece { region, place: Place::Known(self.stored(&message, entry.dtype)?) })
    }

    fn stored(&mut self, message: &BundleEntry, dtype: DType) -> Result<Stored> {
        let &BundleEntry { shard, offset, size, masked_crc, .. } = message;
        let source = self.shards.get(shard as usize).filter(|_| offset >= 0 && size >= 0);
        let source = source
            .ok_or_else(|| err!(DataLoss, "no such place: {size} bytes at {offset} of shard {shard}"))?;
        let range = offset as u64..offset as u64 + size as u64;
        if size > 0 {
            self.extents.push((shard, range.start, range.end));
        }
        let (encoding, checksum) = match dtype {
            DType::STRING => (
                Encoding::BundleStrings { masked_crc, big_endian: self.big_endian, spans: Arc::default() },
                None,
            ),
            DType::VARIANT if !self.big_endian => (Encoding::BundleVariants { masked_crc }, None),
            _ if self.big_endian => (Encoding::BigEndian, Some(masked_crc)),
            _ => (Encoding::Plain, Some(masked_crc)),
        };
        Ok(Stored { encoding, ..Stored::plain(source, range, checksum) })
    }

    /// No writer lets tensors share bytes, and by doing so a small file could fill any memory.
    fn require_disjoint(&mut self) -> Result<()> {
        self.extents.sort_unstable();
        for ((shard, _, end), (next_shard, start, _)) in self.extents.iter().zip(self.extents.iter().skip(1))
        {
            ensure!(
                shard != next_shard || end <= start,
                DataLoss,
                "two tensors share offset {start} of shard {shard}"
            );
        }
        Ok(())
    }
}
