//! Reads a map entry that is so short that each length in it takes one byte, as most entries are.
//!
//! ```text
//! ITEM length  KEY length key  VALUE length  kind length  ITEM length  packed numbers
//!                              VALUE length  kind length  the fields of strings
//! ```
//!
//! The first two lengths determine the others, so a few comparisons check all the headers. They read from a
//! window of a fixed size, which saves the bounds checks. Any other entry, valid or not, gives `None`.

use super::feature::Kind;
use super::keys::{Head, KeyTable};
use super::layout::{ITEM, KEY, VALUE};
use crate::encoding::wire::tag;

/// The longest list that `ShortEntry::list` returns.
pub const CHUNK_BYTES: usize = 64;
/// The tag and the length of a field.
const HEADER_BYTES: usize = 2;
const KEY_START: usize = 2 * HEADER_BYTES;
/// Selects the bits of a length that takes one byte.
const LENGTH_BITS: u8 = 0x7f;
/// Enough for any short key, the headers after it, and a chunk.
pub const WINDOW_BYTES: usize = KEY_START + LENGTH_BITS as usize + size_of::<u64>() + CHUNK_BYTES;

/// The headers between an entry's key and a list of one kind.
#[derive(Clone, Copy)]
pub struct ListHeaders {
    /// What they would be for a list of no bytes, as a little-endian word.
    when_empty: u64,
    /// Selects their bytes in such a word.
    mask: u64,
    len: u8,
}

impl ListHeaders {
    /// Headers that no entry has.
    pub const NONE: Self = Self { when_empty: 0, mask: u64::MAX, len: 0 };

    pub const fn of(kind: Kind) -> Self {
        let (len, bytes) = match kind {
            Kind::Bytes => (4, [tag(VALUE), 2, tag(kind as u64), 0, 0, 0, 0, 0]),
            _ => (6, [tag(VALUE), 4, tag(kind as u64), 2, tag(ITEM), 0, 0, 0]),
        };
        Self { when_empty: u64::from_le_bytes(bytes), mask: (1 << (8 * len)) - 1, len }
    }
}

/// A field of a map, which is an entry of one key and then one value.
#[derive(Clone, Copy)]
pub struct ShortEntry<'a> {
    /// It starts with the field.
    window: &'a [u8; WINDOW_BYTES],
}

impl<'a> ShortEntry<'a> {
    /// Reads the field that `bytes` start with. The caller must check that it ends within the map.
    #[inline(always)]
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let entry = Self::read_again(bytes)?;
        let start = u32::from_le_bytes(*entry.window.first_chunk()?);
        let fixed_bits = u32::from_le_bytes([0xff, !LENGTH_BITS, 0xff, !LENGTH_BITS]);
        if start & fixed_bits != u32::from_le_bytes([tag(ITEM), 0, tag(KEY), 0]) {
            return None;
        }
        let value_header = u16::from_le_bytes(*entry.window.get(entry.key_end()..)?.first_chunk()?);
        // If the key reaches past the entry, this wraps to a length that no header has.
        let value_len = entry.field_len().wrapping_sub(entry.key_end() + HEADER_BYTES);
        (usize::from(value_header) == value_len << 8 | usize::from(tag(VALUE))).then_some(entry)
    }

    /// Like `read`, for bytes that it has accepted before.
    #[inline(always)]
    pub fn read_again(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { window: bytes.first_chunk()? })
    }

    /// The size of the whole field.
    #[inline(always)]
    pub fn field_len(self) -> usize {
        let [_, len, ..] = *self.window;
        HEADER_BYTES + usize::from(len)
    }

    #[inline(always)]
    fn key_end(self) -> usize {
        let [_, _, _, len, ..] = *self.window;
        KEY_START + usize::from(len & LENGTH_BITS)
    }

    /// The number that the entry's key has in `keys`.
    #[inline(always)]
    pub fn find_key(self, keys: &KeyTable) -> Option<usize> {
        let (_, from_length) = self.window.split_at(KEY_START - 1);
        match from_length.first_chunk().and_then(Head::read_short) {
            Some(head) => keys.find_short(&head),
            None => keys.find(self.window.get(KEY_START..self.key_end())?),
        }
    }

    /// If the entry has a list with these headers, returns a chunk that starts with it, and its size.
    #[inline(always)]
    pub fn list(self, headers: ListHeaders) -> Option<(&'a [u8; CHUNK_BYTES], usize)> {
        // The remainder changes nothing, but tells the compiler that the chunk is within the window.
        let start = self.key_end() + usize::from(headers.len) % size_of::<u64>();
        let len = self.field_len().wrapping_sub(start);
        if len > CHUNK_BYTES {
            return None;
        }
        // Every second byte is a length, and each of those grows with the list.
        let expected = headers.when_empty + len as u64 * 0x0100_0100_0100;
        let found = u64::from_le_bytes(*self.window.get(self.key_end()..)?.first_chunk()?);
        if (found ^ expected) & headers.mask != 0 {
            return None;
        }
        Some((self.window.get(start..)?.first_chunk()?, len))
    }
}
