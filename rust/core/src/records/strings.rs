//! The byte strings of a column.
//!
//! Short strings are copied end to end. Sharing them would make every thread update one mapping's reference
//! count for each value, which is slower than the copy. Long strings share the buffer that they were read
//! into.

use std::collections::TryReserveError;
use std::ops::Range;

use crate::encoding::wire;
use crate::io::Bytes;

const LONG_BYTES: usize = 2048;

#[derive(Default)]
pub struct Strings {
    copied: Vec<u8>,
    /// Where each string ends in `copied`. A shared one takes no room there.
    ends: Vec<usize>,
    /// The position and the bytes of each shared string, sorted by position.
    shared: Vec<(usize, Bytes)>,
}

impl Strings {
    #[inline]
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The length of all the strings together.
    pub fn bytes(&self) -> usize {
        let shared: usize = self.shared.iter().map(|(_, string)| string.len()).sum();
        self.copied.len() + shared
    }

    #[inline]
    pub fn get(&self, position: usize) -> &[u8] {
        self.get_with_owner(position).0
    }

    /// Returns a string and, if it is shared, the `Bytes` that hold it.
    #[inline]
    fn get_with_owner(&self, position: usize) -> (&[u8], Option<&Bytes>) {
        let start = if position == 0 { 0 } else { self.ends[position - 1] };
        let end = self.ends[position];
        if start == end
            && let Ok(found) = self.shared.binary_search_by_key(&position, |(position, _)| *position)
        {
            let (_, shared) = &self.shared[found];
            return (shared, Some(shared));
        }
        (&self.copied[start..end], None)
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut start = 0;
        self.ends.iter().enumerate().map(move |(position, &end)| {
            let copied = &self.copied[std::mem::replace(&mut start, end)..end];
            // Only an empty string can stand for a shared one.
            if copied.is_empty() { self.get(position) } else { copied }
        })
    }

    /// Returns where each string starts and where the last one ends, and all their bytes end to end.
    pub fn into_joined(self) -> Result<(Vec<i64>, Vec<u8>), TryReserveError> {
        let mut offsets = Vec::new();
        offsets.try_reserve_exact(self.count() + 1)?;
        offsets.push(0);
        if self.shared.is_empty() {
            offsets.extend(self.ends.iter().map(|&end| end as i64));
            return Ok((offsets, self.copied));
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.bytes())?;
        for string in self.iter() {
            bytes.extend_from_slice(string);
            offsets.push(bytes.len() as i64);
        }
        Ok((offsets, bytes))
    }

    /// Makes room to copy `count` more strings, of `bytes` together.
    #[inline]
    pub fn reserve(&mut self, count: usize, bytes: usize) -> Result<(), TryReserveError> {
        self.ends.try_reserve(count)?;
        self.copied.try_reserve(bytes)
    }

    #[inline(always)]
    pub fn push(&mut self, string: &[u8]) -> Result<(), TryReserveError> {
        self.reserve(1, string.len())?;
        self.copied.extend_from_slice(string);
        self.ends.push(self.copied.len());
        Ok(())
    }

    /// Like `push`, but shares a long string if there is an `owner`, within which it must lie.
    #[inline(always)]
    pub fn push_from(&mut self, string: &[u8], owner: Option<&Bytes>) -> Result<(), TryReserveError> {
        match owner {
            Some(owner) if string.len() >= LONG_BYTES => self.share(string, owner),
            _ => self.push(string),
        }
    }

    fn share(&mut self, string: &[u8], owner: &Bytes) -> Result<(), TryReserveError> {
        self.shared.try_reserve(1)?;
        self.push(&[])?;
        self.shared.push((self.count() - 1, owner.slice(wire::range_in(owner, string))));
        Ok(())
    }

    pub fn extend(&mut self, more: &Self) -> Result<(), TryReserveError> {
        self.reserve(more.count(), more.copied.len())?;
        self.shared.try_reserve(more.shared.len())?;
        for (position, string) in &more.shared {
            self.shared.push((self.count() + position, string.clone()));
        }
        self.extend_joined(&more.copied, &more.ends)
    }

    /// Appends strings that lie end to end at the start of `bytes`.
    #[inline]
    pub fn extend_joined(&mut self, bytes: &[u8], ends: &[usize]) -> Result<(), TryReserveError> {
        let bytes = &bytes[..ends.last().copied().unwrap_or(0)];
        self.reserve(ends.len(), bytes.len())?;
        let base = self.copied.len();
        self.ends.extend(ends.iter().map(|end| base + end));
        self.copied.extend_from_slice(bytes);
        Ok(())
    }

    /// Appends the strings at these positions of `more`.
    pub fn extend_from(&mut self, more: &Self, positions: Range<usize>) -> Result<(), TryReserveError> {
        for position in positions {
            let (string, owner) = more.get_with_owner(position);
            self.push_from(string, owner)?;
        }
        Ok(())
    }

    pub fn truncate(&mut self, count: usize) {
        self.ends.truncate(count);
        self.copied.truncate(self.ends.last().copied().unwrap_or(0));
        let kept = self.shared.partition_point(|(position, _)| *position < count);
        self.shared.truncate(kept);
    }
}
