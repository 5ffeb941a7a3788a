//! Reads a source from front to back, plain or compressed, with look-ahead and in constant memory.

use std::sync::Arc;

use super::inflate::Inflater;
use super::{Bytes, CHUNK_BYTES, Compression, Handle, Source};
use crate::Result;
use crate::runtime::cpu;

/// A positional read fetches at least this much: a page when hopping over large records, where the
/// rest would be wasted, and more when reading on.
const READ_AFTER_SKIP: usize = 4 << 10;

pub struct Stream {
    input: Input,
    /// The offset of the next byte, after inflating.
    position: u64,
    /// Bytes that were read ahead are `buffer[start..end]`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    read_size: usize,
}

enum Input {
    Plain(Arc<Handle>),
    Compressed(Box<Inflater>),
}

impl Stream {
    pub fn new(source: &Source, compression: Option<Compression>) -> Result<Self> {
        let handle = source.handle()?;
        let input = match compression {
            None => Input::Plain(handle),
            Some(compression) => Input::Compressed(Box::new(Inflater::new(handle, compression))),
        };
        Ok(Self { input, position: 0, buffer: Vec::new(), start: 0, end: 0, read_size: READ_AFTER_SKIP })
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// How many bytes are left, if that is known without reading them.
    #[inline]
    pub fn remaining(&self) -> Option<u64> {
        if let Input::Plain(handle) = &self.input { Some(handle.size() - self.position) } else { None }
    }

    /// At least the next `len` bytes, or fewer if the source ends soundly before that.
    #[inline]
    pub fn peek(&mut self, len: u64) -> Result<&[u8]> {
        if self.in_place().is_none() && ((self.end - self.start) as u64) < len {
            self.fill(len)?;
        }
        Ok(match self.in_place().and_then(|handle| handle.as_slice()) {
            Some(all) => all.get(self.position as usize..),
            None => self.buffer.get(self.start..self.end),
        }
        .unwrap_or_default())
    }

    /// Hints that the bytes around this distance ahead will be wanted.
    #[inline]
    pub fn prefetch(&self, distance: u64) {
        let all = self.in_place().and_then(|handle| handle.as_slice()).unwrap_or_default();
        let ahead = all.get(self.position.saturating_add(distance).saturating_sub(32) as usize..);
        ahead.unwrap_or_default().iter().step_by(64).take(2).for_each(cpu::prefetch);
    }

    /// Keeps the first `len` of the bytes that `peek` gave.
    #[inline]
    pub fn keep(&self, len: u64) -> Result<Bytes> {
        if let Some(handle) = self.in_place() {
            return handle.share(self.position..self.position + len);
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(len as usize)?;
        copy.extend_from_slice(self.buffer.get(self.start..self.start + len as usize).unwrap_or_default());
        Ok(copy.into())
    }

    /// Moves on by `len` bytes or to the end, and says how far that was.
    #[inline]
    pub fn skip(&mut self, len: u64) -> Result<u64> {
        let mut left = len;
        loop {
            let buffered = left.min((self.end - self.start) as u64);
            self.start += buffered as usize;
            self.position += buffered;
            left -= buffered;
            if left == 0 {
                return Ok(len);
            }
            if let Some(remaining) = self.remaining() {
                self.position += left.min(remaining);
                if left > READ_AFTER_SKIP as u64 {
                    self.read_size = READ_AFTER_SKIP;
                }
                return Ok(len - left.saturating_sub(remaining));
            }
            if self.peek(1)?.is_empty() {
                return Ok(len - left);
            }
        }
    }

    #[inline]
    fn in_place(&self) -> Option<&Arc<Handle>> {
        match &self.input {
            Input::Plain(handle) if handle.as_slice().is_some() => Some(handle),
            _ => None,
        }
    }

    /// The buffer grows with the bytes that arrive, so a false `len` sizes no allocation.
    fn fill(&mut self, len: u64) -> Result<()> {
        // Moving only when it frees as much as it moves keeps a byte-by-byte scan linear.
        if self.start >= self.end - self.start {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        while ((self.end - self.start) as u64) < len {
            let (held, stop) = ((self.end - self.start) as u64, self.end + self.read_size);
            if self.buffer.len() < stop {
                self.buffer.try_reserve(stop - self.buffer.len())?;
                self.buffer.resize(stop, 0);
            }
            let room = self.buffer.get_mut(self.end..stop).unwrap_or_default();
            let count = match &mut self.input {
                Input::Compressed(inflater) => inflater.allow(held).and_then(|()| inflater.read(room))?,
                Input::Plain(handle) => {
                    let offset = self.position + held;
                    let count = room.len().min((handle.size() - offset) as usize);
                    handle.read_into(offset, room.get_mut(..count).unwrap_or_default())?;
                    count
                }
            };
            if count == 0 {
                break;
            }
            self.end += count;
            self.read_size = (self.read_size * 2).min(CHUNK_BYTES as usize);
        }
        Ok(())
    }
}
