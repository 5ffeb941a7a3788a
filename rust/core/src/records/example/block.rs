//! A few Examples, with their map entries sorted by column. Each Example is a row of the block.

use super::block_column::BlockColumn;
use super::feature::{self, not_an_example};
use super::keys::KeyTable;
use super::layout::ITEM;
use super::row_set::MAX_ROWS;
use super::short_entry::{ShortEntry, WINDOW_BYTES};
use crate::Result;
use crate::encoding::wire::{self, Fields, Value};
use crate::io::Bytes;
use crate::runtime::cpu;

/// A block of large Examples ends at this size, so that they are still in the cache when it is decoded.
const MAX_BYTES: usize = 256 << 10;
/// Each column adds this much to that size, because each takes some time for every block.
const MAX_BYTES_PER_COLUMN: usize = 16 << 10;
/// The most short entries that are looked up before they are inserted.
const MAX_MATCHES: usize = 128;
/// They are looked for in at most this much of a map, so that their offsets fit 32 bits.
const MAX_SEARCHED_BYTES: usize = 1 << 20;
/// Records are often read in order, so the bytes this far past an entry are loaded while it is looked up.
const PREFETCH_DISTANCE: usize = 8 << 10;

#[derive(Clone, Copy)]
pub struct Example<'e> {
    pub bytes: &'e [u8],
    /// The buffer that `bytes` lie within. If there is one, long strings share it and are not copied.
    pub owner: Option<&'e Bytes>,
}

pub struct Block<'e> {
    /// One for each row. If this is truncated, the columns' further rows do not count.
    pub examples: Vec<Example<'e>>,
    pub columns: Vec<BlockColumn<'e>>,
    /// The size of the Examples together.
    bytes: usize,
    matches: [Match; MAX_MATCHES],
    /// Holds a copy of a map's last bytes, so that the windows of its last entries can reach past its end.
    map_end: [u8; 2 * WINDOW_BYTES],
}

/// A short entry that has a column.
#[derive(Clone, Copy, Default)]
struct Match {
    /// Where the entry's field starts.
    start: u32,
    /// The position of its column.
    position: u32,
}

impl<'e> Block<'e> {
    pub fn new(columns: Vec<BlockColumn<'e>>) -> Self {
        let examples = Vec::with_capacity(MAX_ROWS);
        Self { examples, columns, bytes: 0, matches: [Match::default(); _], map_end: [0; _] }
    }

    pub fn is_full(&self) -> bool {
        let max_bytes = MAX_BYTES + MAX_BYTES_PER_COLUMN * self.columns.len();
        self.examples.len() == MAX_ROWS || self.bytes >= max_bytes
    }

    pub fn clear(&mut self) {
        self.examples.clear();
        self.columns.iter_mut().for_each(BlockColumn::clear);
        self.bytes = 0;
    }

    /// Adds a row, even if its Example fails. `keys` has the columns' names.
    pub fn push(&mut self, example: Example<'e>, keys: &KeyTable) -> Result<()> {
        let row = self.examples.len();
        self.examples.push(example);
        self.bytes += example.bytes.len();
        for map in feature::maps(example.bytes) {
            let (is_sequence, mut rest) = map.map_err(|_| not_an_example())?;
            while !rest.is_empty() {
                let taken = if is_sequence { 0 } else { self.take_short_entries(rest, row, keys)? };
                rest = match rest.get(taken..) {
                    Some(later) if taken > 0 => later,
                    _ => self.take_field(rest, is_sequence, row, keys)?,
                };
            }
        }
        Ok(())
    }

    /// Takes the first field of a map, whatever its layout, and returns the fields after it.
    #[inline]
    fn take_field(
        &mut self,
        map: &'e [u8],
        is_sequence: bool,
        row: usize,
        keys: &KeyTable,
    ) -> Result<&'e [u8]> {
        let mut fields = Fields(map);
        if let Some((ITEM, Value::Bytes(entry))) = fields.next().transpose().map_err(|_| not_an_example())? {
            let key = feature::key_of(entry).map_err(|_| not_an_example())?;
            if let Some(position) = keys.find_within(map, key) {
                column_at(&mut self.columns, position).insert(row, is_sequence, entry)?;
            }
        }
        Ok(fields.0)
    }

    /// Takes short entries from the start of a map of plain features, and returns their size.
    ///
    /// One loop looks their keys up, and a second one inserts them. That lets more cache misses overlap.
    #[inline]
    fn take_short_entries(&mut self, map: &'e [u8], row: usize, keys: &KeyTable) -> Result<usize> {
        let map = map.get(..MAX_SEARCHED_BYTES).unwrap_or(map);
        let padded = match self.map_end.get_mut(..map.len()) {
            Some(copy) if map.len() < WINDOW_BYTES => {
                copy.copy_from_slice(map);
                &self.map_end
            }
            _ => map,
        };
        let (mut matches, taken) = cpu::with_wide_vectors(
            #[inline(always)]
            || match_entries(padded, map.len(), keys, &mut self.matches),
        );
        while !matches.is_empty() {
            let columns = self.columns.as_mut_slice();
            matches = cpu::with_wide_vectors(
                #[inline(always)]
                move || insert_short_lists(padded, matches, row, columns),
            );
            if let Some(other) = matches.split_off_first() {
                let field = map.get(other.start as usize..).and_then(|field| wire::split_first(field, ITEM));
                let Some((entry, _)) = field else { unreachable!("a match is an entry of the map") };
                column_at(&mut self.columns, other.position as usize).insert(row, false, entry)?;
            }
        }
        Ok(taken)
    }
}

/// Looks up the short entries at the start of a map, which is the first `map_len` bytes of `padded`. Returns the
/// matches, which it stores in `room`, and the size of all the entries that it took.
#[inline(always)]
fn match_entries<'m>(
    padded: &[u8],
    map_len: usize,
    keys: &KeyTable,
    room: &'m mut [Match; MAX_MATCHES],
) -> (&'m [Match], usize) {
    let mut count = 0;
    let mut rest = padded;
    let padding = padded.len() - map_len;
    while let Some(slot) = room.get_mut(count)
        && let Some(entry) = ShortEntry::read(rest)
        && let Some(later) = rest.get(entry.field_len()..)
        && later.len() >= padding
    {
        cpu::prefetch_at(rest, PREFETCH_DISTANCE);
        if let Some(position) = entry.find_key(keys) {
            let start = padded.len() - rest.len();
            *slot = Match { start: start as u32, position: position as u32 };
            count += 1;
        }
        rest = later;
    }
    let (matches, _) = room.split_at(count);
    (matches, padded.len() - rest.len())
}

/// Inserts matches up to the first that its column's fast path refuses, and returns those from there on.
#[inline(always)]
fn insert_short_lists<'m>(
    padded: &[u8],
    mut matches: &'m [Match],
    row: usize,
    columns: &mut [BlockColumn],
) -> &'m [Match] {
    while let [first, later @ ..] = matches
        && let start = first.start as usize
        && let Some(entry) = padded.get(start..start + WINDOW_BYTES).and_then(ShortEntry::read_again)
        && let Some(column) = columns.get_mut(first.position as usize)
        && column.insert_short(row, entry).is_some()
    {
        matches = later;
    }
    matches
}

#[inline]
pub fn column_at<T>(columns: &mut [T], position: usize) -> &mut T {
    columns.get_mut(position).unwrap_or_else(|| unreachable!("each feature has a column"))
}
