//! Reads a table's index at once and its data blocks on demand.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::block::Cursor;
use super::{FOOTER_BYTES, MAGIC, PLAIN, SNAPPY, TRAILER_BYTES};
use crate::encoding::varint;
use crate::io::{Bytes, Checksum, ReadAt, Source};
use crate::memory::zeroed;
use crate::runtime::interrupt;
use crate::{Cause, Context, Result};

/// Snappy's longest copy makes 64 bytes of 3.
const MAX_SNAPPY_EXPANSION: usize = 22;

pub struct Table {
    source: Arc<Source>,
    /// Each data block, after a key that none of its own exceeds.
    blocks: Vec<(Vec<u8>, Block)>,
}

struct Block {
    stored: Range<u64>,
    content: OnceBox<Found>,
}

/// Where some bytes of a table are. They are unverified until `checksum`, their block's, has passed.
#[derive(Clone)]
pub struct Found {
    pub source: Arc<Source>,
    pub range: Range<u64>,
    pub checksum: Option<Arc<Checksum>>,
}

impl Found {
    pub fn verify(&self) -> Result<()> {
        self.checksum.as_ref().map_or(Ok(()), |checksum| checksum.verify(&self.source))
    }

    fn verified_bytes(&self) -> Result<Bytes> {
        self.verify()?;
        self.source.share(self.range.clone())
    }
}

pub fn has_magic(source: &Source) -> Result<bool> {
    let size = source.size()?;
    Ok(size >= FOOTER_BYTES && source.handle()?.read_array(size - 8)? == MAGIC)
}

impl Table {
    pub fn open(source: Arc<Source>) -> Result<Self> {
        if !has_magic(&source)? {
            return Err(match source.foreign_kind() {
                Some(kind) => kind.refusal("a checkpoint"),
                None => err!(
                    DataLoss,
                    "no table footer: the file is cut short (an unfinished download?) or damaged"
                )
                .because(Cause::CutShort),
            });
        }
        let footer_start = source.size()? - FOOTER_BYTES;
        let footer = source.share(footer_start..footer_start + 40)?;
        let mut handles = &*footer;
        let _metaindex = Block::take(&mut handles, 0..footer_start)?;
        let index = Block::take(&mut handles, 0..footer_start)?;

        let (mut blocks, mut free) = (Vec::<(Vec<u8>, Block)>::new(), 0..index.stored.start);
        let add = |key: &[u8], mut handle: &[u8]| {
            ensure!(blocks.last().is_none_or(|(last, _)| &last[..] < key), DataLoss, "keys are out of order");
            let block = Block::take(&mut handle, free.clone())?;
            free.start = block.stored.end + TRAILER_BYTES;
            blocks.push((key.to_vec(), block));
            Ok(())
        };
        index.for_each(&source, add).at(|| "index block")?;
        Ok(Self { source, blocks })
    }

    pub fn path(&self) -> &std::path::Path {
        self.source.path()
    }

    /// Finds a value without reading or verifying it.
    pub fn find(&self, key: &[u8]) -> Result<Option<Found>> {
        let position = self.blocks.partition_point(|(limit, _)| &limit[..] < key);
        let Some((_, block)) = self.blocks.get(position) else { return Ok(None) };
        let content = block.content(&self.source)?;
        let handle = content.source.handle()?;
        match Cursor::new(&*handle, content.range.clone()).and_then(|cursor| cursor.find(key)) {
            Ok(Some(range)) => Ok(Some(Found { range, ..content.clone() })),
            // Damage is the likelier cause, and the clearer message.
            other => content.verify().and(other.map(|_| None)),
        }
    }

    /// A verified value.
    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.find(key)?.map(|found| found.verified_bytes()).transpose()
    }

    /// Visits every entry in order, verified.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.blocks.iter().try_for_each(|(_, block)| block.for_each(&self.source, &mut visit))
    }
}

impl Block {
    /// Takes a block's offset and size off `bytes`. With its trailer it must lie in `free`.
    fn take(bytes: &mut &[u8], free: Range<u64>) -> Result<Self> {
        let stored = varint::take(bytes).zip(varint::take(bytes)).map(|(at, len)| at..at.saturating_add(len));
        let fits =
            |at: &Range<u64>| at.start >= free.start && at.end.saturating_add(TRAILER_BYTES) <= free.end;
        let stored =
            stored.filter(fits).ok_or_else(|| err!(DataLoss, "a table block lies outside bytes {free:?}"))?;
        Ok(Self { stored, content: OnceBox::new() })
    }

    fn content(&self, source: &Arc<Source>) -> Result<&Found> {
        self.content.get_or_try_init(|| {
            let [kind, masked @ ..] = source.handle()?.read_array::<5>(self.stored.end)?;
            let checksum = Checksum::new(self.stored.start..self.stored.end + 1, u32::from_le_bytes(masked));
            let stored =
                Found { source: source.clone(), range: self.stored.clone(), checksum: Some(checksum.into()) };
            if kind == PLAIN {
                return Ok(Box::new(stored));
            }
            stored.verify()?;
            ensure!(
                kind == SNAPPY,
                Unimplemented,
                "block at offset {} has compression type {kind}",
                self.stored.start
            );
            let plain = Source::derived(source.path(), move || unsnap(&stored.verified_bytes()?));
            Ok(Box::new(Found { range: 0..plain.size()?, source: plain, checksum: None }))
        })
    }

    fn for_each(
        &self,
        source: &Arc<Source>,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        interrupt::check()?;
        let bytes = self.content(source)?.verified_bytes()?;
        let bytes: &[u8] = &bytes;
        let mut cursor = Cursor::new(bytes, 0..bytes.len() as u64)?;
        while let Some((key, value)) = cursor.advance()? {
            visit(key, &bytes.read(value)?)?;
        }
        Ok(())
    }
}

fn unsnap(compressed: &[u8]) -> Result<Vec<u8>> {
    let damaged = |error: snap::Error| err!(DataLoss, "damaged block: {error}");
    let (len, stored) = (snap::raw::decompress_len(compressed).map_err(damaged)?, compressed.len());
    ensure!(
        len <= stored * MAX_SNAPPY_EXPANSION,
        DataLoss,
        "a Snappy block of {stored} bytes cannot hold {len}"
    );
    let mut plain = zeroed(len)?;
    snap::raw::Decoder::new().decompress(compressed, &mut plain).map_err(damaged)?;
    Ok(plain)
}
