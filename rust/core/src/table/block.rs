//! One block of a table: entries, the u32 offset of each restart point, and their u32 count.
//!
//! An entry is three varints (key bytes shared with the entry before, key bytes that follow, value
//! length), the rest of the key, and the value. A restart point is an entry that shares nothing.

use std::ops::Range;

use crate::Result;
use crate::encoding::varint;
use crate::io::ReadAt;

/// With a restart every 16 entries, keys come to at most 16 times their block. Without, a small
/// block could spell out gigabytes of them.
const MAX_KEY_EXPANSION: u64 = 256;

/// Walks a block without touching its values, which can be gigabytes.
pub struct Cursor<'a, D: ReadAt + ?Sized> {
    data: &'a D,
    /// Where the entries lie in `data`. The restart points follow them.
    entries: Range<u64>,
    restarts: u64,
    offset: u64,
    key: Vec<u8>,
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
        let (offset, end) = (self.offset, self.entries.end);
        if offset >= end {
            return Ok(None);
        }
        let malformed = || err!(DataLoss, "malformed table entry at offset {offset}");
        let head = self.data.read(offset..end.min(offset + 15))?;
        let mut rest = &*head;
        let mut length =
            || varint::take(&mut rest).filter(|&len| len <= u32::MAX.into()).ok_or_else(malformed);
        let (shared, fresh, value_len) = (length()?, length()?, length()?);
        let key_start = offset + (head.len() - rest.len()) as u64;
        let value = key_start + fresh..key_start + fresh + value_len;
        if shared > self.key.len() as u64 || value.end > end {
            return Err(malformed());
        }
        self.key_budget = self.key_budget.checked_sub(shared).ok_or_else(malformed)?;
        self.key.truncate(shared as usize);
        self.key.extend_from_slice(&self.data.read(key_start..value.start)?);
        self.offset = value.end;
        Ok(Some((&self.key, value)))
    }

    pub fn find(mut self, key: &[u8]) -> Result<Option<Range<u64>>> {
        let (mut low, mut high) = (0, self.restarts);
        while high - low > 1 {
            let middle = low.midpoint(high);
            self.restart(middle)?;
            match self.advance()? {
                Some((found, _)) if found <= key => low = middle,
                _ => high = middle,
            }
        }
        self.restart(low)?;
        while let Some((found, value)) = self.advance()? {
            if found >= key {
                return Ok((found == key).then_some(value));
            }
        }
        Ok(None)
    }

    fn restart(&mut self, point: u64) -> Result<()> {
        let offset = u32::from_le_bytes(self.data.read_array(self.entries.end + 4 * point)?);
        self.offset = self.entries.start + u64::from(offset);
        self.key.clear();
        Ok(())
    }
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
        let mut shared = 0;
        if !self.entries.is_multiple_of(self.restart_interval) {
            shared = key.iter().zip(&self.last_key).take_while(|(a, b)| a == b).count();
        } else if self.entries > 0 {
            self.restarts.push(self.bytes.len() as u32);
        }
        for length in [shared as u64, (key.len() - shared) as u64, value_len] {
            varint::put(&mut self.bytes, length);
        }
        self.bytes.extend(key.iter().skip(shared));
        key.clone_into(&mut self.last_key);
        self.entries += 1;
    }

    /// Gives the bytes held and the restart points, and starts a new block. The last key stays.
    pub fn finish(&mut self) -> Vec<u8> {
        let restarts = std::mem::replace(&mut self.restarts, vec![0]);
        let count = restarts.len() as u32;
        self.bytes.extend(restarts.into_iter().chain([count]).flat_map(u32::to_le_bytes));
        self.entries = 0;
        std::mem::take(&mut self.bytes)
    }
}
