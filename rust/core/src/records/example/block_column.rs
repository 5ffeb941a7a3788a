//! What the Examples of a block have for one column.

use std::collections::TryReserveError;
use std::hint::select_unpredictable;

use super::feature::Kind;
use super::row_set::{PerRow, RowSet};
use super::short_entry::{CHUNK_BYTES, ListHeaders, ShortEntry};
use super::usual;

/// A list of this size is not copied, since that would cost more than decoding in bulk saves.
pub const LONG_LIST_BYTES: usize = 256;
/// The guessed size of a list, for reserving memory.
const GUESSED_LIST_BYTES: usize = 16;

/// What one Example has for a column.
#[derive(Clone, Copy)]
pub enum Found<'a> {
    Nothing,
    /// The name as a feature list where a plain feature is wanted, or the reverse.
    InOtherSection,
    /// A list of the column's kind, as `usual::list_of` gives it.
    List(&'a [u8]),
    /// A map entry of any layout.
    Entry(&'a [u8]),
}

/// The lists of all of a block's rows.
#[derive(Clone, Copy)]
pub struct Lists<'a> {
    /// The lists, end to end.
    pub bytes: &'a [u8],
    /// The same, and then `CHUNK_BYTES` more.
    pub padded: &'a [u8],
    /// The size of each row's list, or zero.
    pub lens: &'a PerRow,
    /// The rows that have a list.
    pub rows: RowSet,
}

/// One column's entries in a block. It copies the short list of an entry that has the usual layout, and
/// refers to any other entry.
///
/// Hundreds of these do not fit in the L1 cache, so the fields that `insert_short` needs come first.
#[repr(C)]
pub struct BlockColumn<'e> {
    /// The copied lists, end to end.
    lists: Vec<u8>,
    /// The rows that have a list or an entry.
    present: RowSet,
    headers: ListHeaders,
    list_lens: PerRow,
    /// The kind of the lists that are copied, if any are.
    kind: Option<Kind>,
    is_sequence: bool,
    /// The rows that have one of `entries`. It replaces any list of that row.
    with_entry: RowSet,
    entries: Vec<&'e [u8]>,
    in_other_section: RowSet,
}

impl<'e> BlockColumn<'e> {
    /// Makes an empty column for this many rows. It copies the lists of `kind`, if there is one.
    pub fn new(kind: Option<Kind>, is_sequence: bool, rows: usize) -> Result<Self, TryReserveError> {
        let mut lists = Vec::new();
        if kind.is_some() {
            lists.try_reserve_exact(rows * GUESSED_LIST_BYTES + 2 * CHUNK_BYTES)?;
        }
        Ok(Self {
            lists,
            present: RowSet::default(),
            headers: kind.map_or(ListHeaders::NONE, ListHeaders::of),
            list_lens: [0; _],
            kind,
            is_sequence,
            with_entry: RowSet::default(),
            entries: Vec::new(),
            in_other_section: RowSet::default(),
        })
    }

    pub fn clear(&mut self) {
        self.lists.clear();
        self.present = RowSet::default();
        self.list_lens = [0; _];
        self.with_entry = RowSet::default();
        self.entries.clear();
        self.in_other_section = RowSet::default();
    }

    /// Adds an entry to the block's last row. Of several entries, the last one counts.
    #[inline]
    pub fn insert(&mut self, row: usize, is_sequence: bool, entry: &'e [u8]) -> Result<(), TryReserveError> {
        if is_sequence != self.is_sequence {
            self.in_other_section.insert(row);
            return Ok(());
        }
        if !self.present.contains(row)
            && let Some(kind) = self.kind
            && let Some(list) = usual::entry_list(entry, kind)
            && list.len() < LONG_LIST_BYTES
            && let Some(list_len) = self.list_lens.get_mut(row)
        {
            self.lists.try_reserve(list.len() + CHUNK_BYTES)?;
            self.lists.extend_from_slice(list);
            *list_len = list.len() as u16;
        } else {
            if self.with_entry.contains(row) {
                self.entries.pop();
            }
            self.entries.try_reserve(1)?;
            self.entries.push(entry);
            self.with_entry.insert(row);
        }
        self.present.insert(row);
        Ok(())
    }

    /// The fast path of `insert`, for a plain feature. If it fails, it changes nothing.
    #[inline(always)]
    pub fn insert_short(&mut self, row: usize, entry: ShortEntry) -> Option<()> {
        let list_len = self.list_lens.get_mut(row)?;
        let (chunk, len) = entry.list(self.headers)?;
        if self.present.contains(row) || self.lists.capacity() - self.lists.len() < CHUNK_BYTES {
            return None;
        }
        *list_len = len as u16;
        self.present.insert(row);
        append_from_chunk(&mut self.lists, chunk, len);
        Some(())
    }

    /// What each row has, for as many rows as a block can hold.
    #[inline]
    pub fn rows(&self) -> impl Iterator<Item = Found<'_>> {
        let mut lists = self.lists.as_slice();
        let mut entries = self.entries.iter().copied();
        self.list_lens.iter().enumerate().map(move |(row, &len)| {
            let Some(list) = lists.split_off(..usize::from(len)) else { unreachable!("the list was copied") };
            let entry = if self.with_entry.contains(row) { entries.next() } else { None };
            self.found(row, entry, list)
        })
    }

    /// What the block's last row has, in a column that copies no lists.
    #[inline]
    pub fn last_row(&self, row: usize) -> Found<'_> {
        let entry = if self.with_entry.contains(row) { self.entries.last().copied() } else { None };
        self.found(row, entry, &[])
    }

    #[inline(always)]
    fn found<'a>(&self, row: usize, entry: Option<&'a [u8]>, list: &'a [u8]) -> Found<'a> {
        match entry {
            Some(entry) => Found::Entry(entry),
            None if self.present.contains(row) => Found::List(list),
            None if self.in_other_section.contains(row) => Found::InOtherSection,
            None => Found::Nothing,
        }
    }

    /// Ends the block, and returns its lists. Those of its `rows` rows that have nothing get `default`, if there
    /// is one. Returns `None` if a row has anything but a list, if there are further rows, or if memory runs out.
    #[inline(always)]
    pub fn finish_lists(&mut self, rows: usize, default: Option<&[u8]>) -> Option<Lists<'_>> {
        let all = RowSet::first(rows);
        let has_only_lists = self.with_entry.is_empty() && self.in_other_section.is_empty();
        if self.kind.is_none() || !has_only_lists || !self.present.is_subset(all) {
            return None;
        }
        if let Some(default) = default
            && self.present != all
        {
            self.fill_absent(rows, default)?;
        }
        let len = self.lists.len();
        self.lists.try_reserve(CHUNK_BYTES).ok()?;
        self.lists.extend_from_slice(&[0; CHUNK_BYTES]);
        let padded = self.lists.as_slice();
        Some(Lists { bytes: padded.get(..len)?, padded, lens: &self.list_lens, rows: self.present })
    }

    /// Gives the list `default` to each of the first `rows` rows that has none.
    fn fill_absent(&mut self, rows: usize, default: &[u8]) -> Option<()> {
        let default_len = u16::try_from(default.len()).ok()?;
        let default_start = self.lists.len();
        let mut filled = Vec::new();
        filled.try_reserve_exact(default_start + rows * default.len() + CHUNK_BYTES).ok()?;
        // With the default and a padding after the lists, each row is one copy from there, with no branch.
        self.lists.try_reserve(default.len() + CHUNK_BYTES).ok()?;
        self.lists.extend_from_slice(default);
        self.lists.extend_from_slice(&[0; CHUNK_BYTES]);
        let mut list_start = 0;
        for (row, len) in self.list_lens.iter_mut().take(rows).enumerate() {
            let is_present = self.present.contains(row);
            let start = select_unpredictable(is_present, list_start, default_start);
            list_start += usize::from(*len);
            *len = select_unpredictable(is_present, *len, default_len);
            let (_, source) = self.lists.split_at(start);
            match source.first_chunk() {
                Some(chunk) if usize::from(*len) <= CHUNK_BYTES => {
                    append_from_chunk(&mut filled, chunk, usize::from(*len))
                }
                _ => filled.extend_from_slice(source.split_at(usize::from(*len)).0),
            }
        }
        self.lists = filled;
        self.present = RowSet::first(rows);
        Some(())
    }
}

/// Appends the first `len` bytes of `chunk`. A copy of a fixed size needs no loop, whose end would be
/// mispredicted.
#[inline(always)]
fn append_from_chunk(out: &mut Vec<u8>, chunk: &[u8; CHUNK_BYTES], len: usize) {
    let end = out.len() + len;
    out.extend_from_slice(chunk);
    out.truncate(end);
}
