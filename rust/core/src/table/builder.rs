//! Writes a table, choosing block ends and index keys as TensorFlow does.

use super::block::BlockBuilder;
use super::{FOOTER_BYTES, MAGIC, PLAIN};
use crate::Result;
use crate::encoding::{crc, varint};
use crate::io::Output;
use crate::store::publish::Staged;

pub const BLOCK_BYTES: u64 = 256 << 10;
const RESTART_INTERVAL: usize = 16;

pub struct TableBuilder {
    output: Output,
    block: BlockBuilder,
    index: BlockBuilder,
    /// The last closed block, whose index key depends on the key that comes next.
    unindexed: Option<Vec<u8>>,
}

impl TableBuilder {
    pub fn new(output: Output) -> Self {
        Self {
            output,
            block: BlockBuilder::new(RESTART_INTERVAL),
            index: BlockBuilder::new(1),
            unindexed: None,
        }
    }

    /// Keys must ascend.
    pub fn add(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.start_entry(key, value.len() as u64)?;
        self.block.bytes.extend_from_slice(value);
        if self.block.size() >= BLOCK_BYTES {
            self.close_block(self.output.position(), 0)?;
        }
        Ok(())
    }

    /// Adds a value of `head` and then `len` bytes, which `write` sends straight to the file and
    /// returns the CRC of. `len` must be at least `BLOCK_BYTES`, so that the entry ends its block.
    pub fn add_large(
        &mut self,
        key: &[u8],
        head: &[u8],
        len: u64,
        write: impl FnOnce(&mut Output) -> Result<u32>,
    ) -> Result<()> {
        self.start_entry(key, head.len() as u64 + len)?;
        self.block.bytes.extend_from_slice(head);
        let (start, before) = (self.output.position(), std::mem::take(&mut self.block.bytes));
        self.output.write(&before)?;
        let so_far = crc::combine(crc::of(&before), write(&mut self.output)?, len);
        self.close_block(start, so_far)
    }

    pub fn finish(mut self) -> Result<Staged> {
        if !self.block.is_empty() {
            self.close_block(self.output.position(), 0)?;
        }
        self.index_block(successor(&self.block.last_key));
        let mut footer = Vec::new();
        for block in [BlockBuilder::new(1).finish(), self.index.finish()] {
            footer.extend(self.end_block(self.output.position(), 0, block)?);
        }
        footer.resize(FOOTER_BYTES as usize - MAGIC.len(), 0);
        footer.extend(MAGIC);
        self.output.write(&footer)?;
        self.output.finish()
    }

    fn start_entry(&mut self, key: &[u8], value_len: u64) -> Result<()> {
        let is_first = self.block.is_empty() && self.unindexed.is_none();
        ensure!(is_first || key > &self.block.last_key[..], InvalidArgument, "table keys must ascend");
        ensure!(
            value_len < 1 << 31,
            InvalidArgument,
            "a table value of {value_len} bytes is over the 2 GiB limit"
        );
        if key.len() as u64 + value_len >= 2 * BLOCK_BYTES && !self.block.is_empty() {
            self.close_block(self.output.position(), 0)?;
        }
        if self.unindexed.is_some() {
            self.index_block(separator(&self.block.last_key, key));
        }
        self.block.start_entry(key, value_len);
        Ok(())
    }

    fn index_block(&mut self, key: Vec<u8>) {
        if let Some(handle) = self.unindexed.take() {
            self.index.start_entry(&key, handle.len() as u64);
            self.index.bytes.extend(handle);
        }
    }

    fn close_block(&mut self, start: u64, crc_so_far: u32) -> Result<()> {
        let rest = self.block.finish();
        self.unindexed = Some(self.end_block(start, crc_so_far, rest)?);
        Ok(())
    }

    /// Writes the rest of the block that began at `start`, and its trailer. Returns its handle.
    fn end_block(&mut self, start: u64, crc_so_far: u32, mut rest: Vec<u8>) -> Result<Vec<u8>> {
        let mut handle = Vec::new();
        varint::put(&mut handle, start);
        varint::put(&mut handle, self.output.position() + rest.len() as u64 - start);
        rest.push(PLAIN);
        rest.extend(crc::mask(crc::extend(crc_so_far, &rest)).to_le_bytes());
        self.output.write(&rest)?;
        Ok(handle)
    }
}

/// A short key from `last` up to, but not including, `next`.
fn separator(last: &[u8], next: &[u8]) -> Vec<u8> {
    match last.iter().zip(next).enumerate().find(|(_, (a, b))| a != b) {
        Some((at, (&a, &b))) if b - a > 1 => last.iter().take(at).copied().chain([a + 1]).collect(),
        _ => last.to_vec(),
    }
}

/// A short key that is not below `last`.
fn successor(last: &[u8]) -> Vec<u8> {
    match last.iter().enumerate().find(|(_, byte)| **byte != 0xff) {
        Some((at, byte)) => last.iter().take(at).copied().chain([byte + 1]).collect(),
        None => last.to_vec(),
    }
}
