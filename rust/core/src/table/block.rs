//! One block of a table: entries, the u32 offset of each restart point, and their u32 count.
//!
//! An entry is three varints (key bytes shared with the entry before, key bytes that follow, value
//! length), the rest of the key, and the value. A restart point is an entry that shares nothing.

use std::ops::Range;

use crate::Result;
use crate::encoding::varint;
use crate::io::ReadAt;

/// How many times its own size a block's keys may add up to. With a restart every 16 entries, they come
/// to at most 16 times. Without restarts, a small block could expand to gigabytes of keys.
const MAX_KEY_EXPANSION: u64 = 256;
/// An entry starts with three 32-bit varints.
const MAX_ENTRY_HEADER_BYTES: u64 = 15;

/// Walks a block without touching its values, which can be gigabytes.
pub struct Cursor<'a, D: ReadAt + ?Sized> {
    data: &'a D,
    /// Where the entries lie in `data`. The restart points follow them.
    entries: Range<u64>,
    restarts: u64,
    offset: u64,
    key: Vec<u8>,
    /// The bytes that further keys may still share with the keys before them.
    key_budget: u64,
}

impl<'a, D: ReadAt + ?Sized> Cursor<'a, D> {
    pub fn new(data: &'a D, block: Range<u64>) -> Result<Self> {
        let len = block.end - block.start;
        ensure!(len >= 4, DataLoss, "a block of {len} bytes is too short");
        let restarts = u64::from(u32::from_le_bytes(data.read_array(block.end - 4)?));
        ensure!(restarts < len / 4, DataLoss, "{restarts} restart points do not fit a block of {len} bytes");
        let entries = block.start..block.end - 4 * (restarts + 1);
        let key_budget = len.saturating_mul(MAX_KEY_EXPANSION);
        Ok(Self { data, entries, restarts, offset: block.start, key: Vec::new(), key_budget })
    }

    /// The next key, and where its value lies.
    #[inline]
    pub fn advance(&mut self) -> Result<Option<(&[u8], Range<u64>)>> {
        let offset = self.offset;
        let end = self.entries.end;
        if offset >= end {
            return Ok(None);
        }
        let malformed = || err!(DataLoss, "malformed table entry at offset {offset}");

        let header = self.data.read(offset..end.min(offset + MAX_ENTRY_HEADER_BYTES))?;
        let mut rest = &*header;
        let shared = take_length(&mut rest).ok_or_else(malformed)?;
        let unshared = take_length(&mut rest).ok_or_else(malformed)?;
        let value_len = take_length(&mut rest).ok_or_else(malformed)?;

        let key_start = offset + (header.len() - rest.len()) as u64;
        let value_start = key_start + unshared;
        let value = value_start..value_start + value_len;
        if shared > self.key.len() as u64 || value.end > end {
            return Err(malformed());
        }
        self.key_budget = self.key_budget.checked_sub(shared).ok_or_else(malformed)?;
        self.key.truncate(shared as usize);
        self.key.extend_from_slice(&self.data.read(key_start..value.start)?);
        self.offset = value.end;
        Ok(Some((&self.key, value)))
    }

    /// Where the value of `key` lies. A binary search finds the restart point to scan from.
    pub fn find(mut self, key: &[u8]) -> Result<Option<Range<u64>>> {
        let mut low = 0;
        let mut high = self.restarts;
        while high - low > 1 {
            let middle = low.midpoint(high);
            self.seek_to_restart(middle)?;
            match self.advance()? {
                Some((found, _)) if found <= key => low = middle,
                _ => high = middle,
            }
        }
        self.seek_to_restart(low)?;
        while let Some((found, value)) = self.advance()? {
            if found >= key {
                return Ok((found == key).then_some(value));
            }
        }
        Ok(None)
    }

    fn seek_to_restart(&mut self, point: u64) -> Result<()> {
        let offset = u32::from_le_bytes(self.data.read_array(self.entries.end + 4 * point)?);
        self.offset = self.entries.start + u64::from(offset);
        self.key.clear();
        Ok(())
    }
}

/// Takes a varint that fits 32 bits off the front of `bytes`.
#[inline(always)]
fn take_length(bytes: &mut &[u8]) -> Option<u64> {
    varint::take(bytes).filter(|&len| len <= u32::MAX.into())
}

pub struct BlockBuilder {
    pub bytes: Vec<u8>,
    restarts: Vec<u32>,
    restart_interval: usize,
    entries: usize,
    pub last_key: Vec<u8>,
}

impl BlockBuilder {
    pub fn new(restart_interval: usize) -> Self {
        Self { bytes: Vec::new(), restarts: vec![0], restart_interval, entries: 0, last_key: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    pub fn size(&self) -> u64 {
        (self.bytes.len() + 4 * self.restarts.len() + 4) as u64
    }

    /// Adds an entry up to its value, which the caller appends.
    pub fn start_entry(&mut self, key: &[u8], value_len: u64) {
        let is_restart = self.entries.is_multiple_of(self.restart_interval);
        // The first restart point is listed from the start.
        if is_restart && self.entries > 0 {
            self.restarts.push(self.bytes.len() as u32);
        }
        let shared = if is_restart { 0 } else { common_prefix_len(key, &self.last_key) };
        varint::put(&mut self.bytes, shared as u64);
        varint::put(&mut self.bytes, (key.len() - shared) as u64);
        varint::put(&mut self.bytes, value_len);
        self.bytes.extend(key.iter().skip(shared));
        key.clone_into(&mut self.last_key);
        self.entries += 1;
    }

    /// Returns `bytes` with the restart points appended, and starts a new block. `last_key` is kept.
    pub fn finish(&mut self) -> Vec<u8> {
        let restarts = std::mem::replace(&mut self.restarts, vec![0]);
        for restart in &restarts {
            self.bytes.extend(restart.to_le_bytes());
        }
        self.bytes.extend((restarts.len() as u32).to_le_bytes());
        self.entries = 0;
        std::mem::take(&mut self.bytes)
    }
}

fn common_prefix_len(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
