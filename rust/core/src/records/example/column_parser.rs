//! Appends one feature of Examples to its column, or explains why it does not match what was asked for.

use super::block::Example;
use super::block_column::{BlockColumn, Found};
use super::bulk::BulkDecoder;
use super::description::suggest_other_features;
use super::encoded::Decoding;
use super::feature::{self, Kind, Unreadable, not_an_example};
use super::layout::{ITEM, VALUE};
use super::row_set::{PerRow, RowSet};
use super::spec::Feature;
use super::usual;
use crate::encoding::wire::{self, Fields, Malformed, Value};
use crate::io::Bytes;
use crate::records::batch::{Column, Values};
use crate::runtime::cpu;
use crate::{Error, Result};

/// The most keys that an error message lists.
const LISTED_KEYS: usize = 20;

/// Builds one feature's column.
pub struct ColumnParser<'a> {
    pub column: Column,
    pub feature: &'a Feature,
    /// Holds stored values until they are converted.
    stored: Values,
    decoding: Decoding,
    /// How many of the column's values `take_added_bytes` has counted.
    measured: usize,
}

/// Why a record does not fit a feature. It is cheap to return from the hot loop; `explain` makes the message.
enum Mismatch {
    Unreadable(Unreadable),
    Missing,
    /// The record has the name only as a feature list, but a plain feature is wanted, or the reverse.
    InOtherSection,
    Kind(Kind),
    /// The row has this many elements.
    Len(usize),
    Conversion(Error),
}

impl<T: Into<Unreadable>> From<T> for Mismatch {
    fn from(cause: T) -> Self {
        Self::Unreadable(cause.into())
    }
}

impl<'a> ColumnParser<'a> {
    pub fn new(feature: &'a Feature, records: usize, expected_values: usize) -> Self {
        Self {
            feature,
            column: feature.empty_column(records, expected_values),
            stored: feature.kind.empty_values(),
            decoding: Decoding::default(),
            measured: 0,
        }
    }

    pub fn finish(mut self, records: usize) -> Column {
        let mut rows = records;
        for offsets in &mut self.column.offsets {
            offsets.truncate(rows + 1);
            rows = offsets.last().map_or(0, |&end| end as usize);
        }
        self.column.values.truncate(rows * self.feature.row_size);
        self.column
    }

    /// Estimates the memory of the values that were added since the last call.
    pub fn take_added_bytes(&mut self) -> u64 {
        let first = std::mem::replace(&mut self.measured, self.column.values.count());
        self.column.values.bytes_from(first) as u64
    }

    /// Appends a block's rows up to the first that fails, and returns that row with its error.
    pub fn append_block(
        &mut self,
        block: &mut BlockColumn,
        examples: &[Example],
        decoder: &mut BulkDecoder,
    ) -> Result<(), (usize, Error)> {
        let start = self.column.values.count();
        let appended = cpu::with_wide_vectors(
            #[inline(always)]
            || self.append_in_bulk(block, examples.len(), decoder),
        );
        if appended.is_some() {
            return Ok(());
        }
        self.column.values.truncate(start);
        self.stored.truncate(0);
        for (row, (&example, found)) in examples.iter().zip(block.rows()).enumerate() {
            self.append_row(found, example).map_err(|error| (row, error))?;
        }
        Ok(())
    }

    /// The fast path of `append_block`. If it fails, it may have added values, but no offsets.
    #[inline(always)]
    fn append_in_bulk(
        &mut self,
        block: &mut BlockColumn,
        rows: usize,
        decoder: &mut BulkDecoder,
    ) -> Option<()> {
        let feature = self.feature;
        let lists = block.finish_lists(rows, feature.default_list.as_deref())?;
        if lists.rows != RowSet::first(rows) && !feature.is_empty_when_absent() {
            return None;
        }
        let mut counts = decoder.decode(lists, self.stored_values())?;
        self.convert_stored().ok()?;
        fit_to_shape(feature, &mut counts, lists.rows)?;
        self.add_offsets(counts.get(..rows)?, lists.rows)
    }

    /// Adds the offsets of a block's rows. `counts` has each row's length in a ragged dimension.
    #[inline(always)]
    fn add_offsets(&mut self, counts: &[u16], present: RowSet) -> Option<()> {
        for offsets in &mut self.column.offsets {
            offsets.try_reserve(counts.len()).ok()?;
        }
        let presence = (0..counts.len()).map(|row| u16::from(present.contains(row)));
        match (self.feature.is_optional, self.column.offsets.as_mut_slice()) {
            (false, []) => {}
            (false, [ragged]) => push_lengths(ragged, counts.iter().copied()),
            (true, [optional]) => push_lengths(optional, presence),
            (true, [optional, ragged]) => {
                push_lengths(optional, presence);
                push_lengths(ragged, present.filter_map(|row| counts.get(row).copied()));
            }
            _ => unreachable!("a plain feature has one level for being optional, and one for being ragged"),
        }
        Some(())
    }

    /// Where decoded values go: into the column, unless `convert_stored` must move them there.
    #[inline(always)]
    fn stored_values(&mut self) -> &mut Values {
        if self.feature.conversion.is_some() { &mut self.stored } else { &mut self.column.values }
    }

    #[inline(always)]
    fn convert_stored(&mut self) -> Result<()> {
        let Some(conversion) = &self.feature.conversion else { return Ok(()) };
        let all = 0..self.stored.count();
        self.feature.convert(conversion, &self.stored, all, &mut self.decoding, &mut self.column.values)?;
        self.stored.truncate(0);
        Ok(())
    }

    /// Appends one row. Handles every valid layout.
    #[inline]
    pub fn append_row(&mut self, found: Found, example: Example) -> Result<()> {
        let appended = match found {
            Found::Entry(entry) => self.append_entry(Some(entry), example),
            Found::List(list) => self.append_list(list),
            Found::InOtherSection => Err(Mismatch::InOtherSection),
            Found::Nothing if self.feature.is_empty_when_absent() => self.push_outermost(0),
            Found::Nothing => self.append_entry(None, example),
        };
        appended.map_err(|mismatch| {
            let error = self.explain(mismatch, example.bytes);
            if self.feature.is_described { suggest_other_features(error) } else { error }
        })
    }

    /// Gives the current record this many items in the outermost level.
    #[inline]
    fn push_outermost(&mut self, len: usize) -> Result<(), Mismatch> {
        let Some(offsets) = self.column.offsets.first_mut() else { unreachable!("the column has offsets") };
        Ok(push_length(offsets, len)?)
    }

    #[inline]
    fn append_list(&mut self, list: &[u8]) -> Result<(), Mismatch> {
        if self.feature.is_optional {
            self.push_outermost(1)?;
        }
        self.append_values(Some(list), std::iter::empty(), None)
    }

    fn append_entry(&mut self, entry: Option<&[u8]>, example: Example) -> Result<(), Mismatch> {
        let feature = self.feature;
        let owner = example.owner;
        if feature.is_optional {
            let is_present = entry.is_some_and(|entry| self.counts_as_present(entry));
            self.push_outermost(usize::from(is_present))?;
            if !is_present {
                return Ok(());
            }
        }
        self.decoding.start_record(example.bytes.len() as u64);
        let parts = wire::repeated(entry.unwrap_or_default(), VALUE);
        if !feature.sequence {
            let list = entry.and_then(|entry| usual::entry_list(entry, feature.kind));
            return self.append_values(list, parts, owner);
        }
        if entry.is_none() && !feature.shape.is_ragged() && feature.default.is_none() {
            return Err(Mismatch::Missing);
        }
        let mut steps = 0;
        for part in parts {
            for step in wire::repeated(part?, ITEM) {
                let list = step.clone().ok().and_then(|message| usual::list_of(message, feature.kind));
                self.append_values(list, std::iter::once(step), owner)?;
                steps += 1;
            }
        }
        if let Some(offsets) = self.column.offsets.get_mut(usize::from(feature.is_optional)) {
            push_length(offsets, steps)?;
        }
        Ok(())
    }

    /// Whether an optional feature with this entry is present. An entry with no kind counts as an empty list
    /// if the shape allows one, and otherwise as absent.
    fn counts_as_present(&self, entry: &[u8]) -> bool {
        let may_be_empty = self.feature.sequence || self.feature.shape.is_ragged();
        // A malformed entry counts as present, so that decoding reports it.
        let is_list =
            |field: Result<(u64, Value), _>| matches!(field, Ok((1..=3, Value::Bytes(_))) | Err(Malformed));
        let has_list = |part: Result<&[u8], _>| part.map_or(true, |part| Fields(part).any(is_list));
        may_be_empty || wire::repeated(entry, VALUE).any(has_list)
    }

    /// Appends the values of a plain feature, or of one step of a feature list. They are in `list` if they have
    /// the usual layout, and otherwise in the `parts` of their Feature message.
    #[inline]
    fn append_values<'p>(
        &mut self,
        list: Option<&[u8]>,
        parts: impl Iterator<Item = Result<&'p [u8], Malformed>>,
        owner: Option<&Bytes>,
    ) -> Result<(), Mismatch> {
        let feature = self.feature;
        let start = self.column.values.count();
        let target = self.stored_values();
        let found = match (list, feature.kind) {
            (Some(fields), Kind::Bytes) => {
                feature::append(fields, owner, target)?;
                Some(feature.kind)
            }
            (Some(packed), _) => {
                feature::append_item(Value::Bytes(packed), None, target)?;
                Some(feature.kind)
            }
            (None, _) => feature::decode(parts, feature.kind, owner, target)?,
        };
        if let Some(kind) = found {
            if kind != feature.kind {
                return Err(Mismatch::Kind(kind));
            }
            self.convert_stored().map_err(Mismatch::Conversion)?;
        } else if let Some(default) = &feature.default {
            self.column.values.extend(default).map_err(|_| Unreadable::OutOfMemory)?;
        } else if !feature.shape.is_ragged() {
            return Err(Mismatch::Missing);
        }

        let added = self.column.values.count() - start;
        let misfit = || Mismatch::Len(added / feature.element_size);
        if !feature.shape.is_ragged() {
            return if added == feature.row_size { Ok(()) } else { Err(misfit()) };
        }
        if !added.is_multiple_of(feature.row_size) {
            return Err(misfit());
        }
        if let Some(offsets) = self.column.offsets.last_mut() {
            push_length(offsets, added / feature.row_size)?;
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, mismatch: Mismatch, example: &[u8]) -> Error {
        let feature = self.feature;
        let name = &feature.name;
        let needed = feature.row_size / feature.element_size;
        match mismatch {
            Mismatch::Unreadable(Unreadable::Malformed) => not_an_example().at(format!("feature {name:?}")),
            Mismatch::Unreadable(Unreadable::OutOfMemory) => {
                err!(OutOfMemory, "feature {name:?} has more values than fit in memory")
            }
            Mismatch::Conversion(error) => error.at(format!("feature {name:?}")),
            Mismatch::Kind(found) => {
                err!(InvalidArgument, "feature {name:?} holds {}, not {}", found.name(), feature.kind.name())
            }
            Mismatch::Len(found) if feature.shape.is_ragged() => {
                let shape = &feature.shape;
                err!(
                    InvalidArgument,
                    "feature {name:?} has {found} values, but its shape {shape} needs a multiple of {needed}"
                )
            }
            Mismatch::Len(found) => {
                err!(
                    InvalidArgument,
                    "feature {name:?} has {found} values, but its shape needs {needed} (shape=None takes any number)"
                )
            }
            Mismatch::InOtherSection if feature.sequence => {
                err!(InvalidArgument, "feature {name:?} is stored as a plain feature; pass sequence=False")
            }
            Mismatch::InOtherSection => {
                err!(InvalidArgument, "feature {name:?} is stored as a feature list; pass sequence=True")
            }
            Mismatch::Missing => {
                let keys = list_keys(example);
                err!(
                    InvalidArgument,
                    "feature {name:?} is missing or unset, and has no default; the record has [{keys}]"
                )
            }
        }
    }
}

/// Checks each row's number of values against the feature's shape. For a ragged shape, it also turns that number
/// into the length of the ragged dimension.
#[inline(always)]
fn fit_to_shape(feature: &Feature, counts: &mut PerRow, mut present: RowSet) -> Option<()> {
    // The number of values in the dimensions of a fixed size.
    let fixed_len = feature.row_size / feature.element_size;
    if !feature.shape.is_ragged() {
        let fits = |row: usize| counts.get(row).is_some_and(|&count| usize::from(count) == fixed_len);
        return present.all(fits).then_some(());
    }
    if fixed_len > 1 {
        for count in counts {
            if !usize::from(*count).is_multiple_of(fixed_len) {
                return None;
            }
            *count = (usize::from(*count) / fixed_len) as u16;
        }
    }
    Some(())
}

/// Like `push_length` for each of `lens`, for which `offsets` has room.
#[inline(always)]
fn push_lengths(offsets: &mut Vec<i64>, lens: impl Iterator<Item = u16>) {
    let mut end = offsets.last().copied().unwrap_or(0);
    offsets.extend(lens.map(move |len| {
        end += i64::from(len);
        end
    }));
}

/// Appends the end offset of a row of `len` items.
#[inline]
fn push_length(offsets: &mut Vec<i64>, len: usize) -> Result<(), Unreadable> {
    let start = offsets.last().copied().unwrap_or(0);
    feature::reserve(offsets, 1)?;
    offsets.push(start + len as i64);
    Ok(())
}

/// The first keys of an Example in sorted order, for a message.
fn list_keys(example: &[u8]) -> String {
    let mut keys = Vec::new();
    // `Block::push` has already walked these entries, so this walk cannot fail.
    let _ = feature::for_each_entry(example, |sequence, key, _| {
        let key = String::from_utf8_lossy(key);
        let note = if sequence { " (sequence=True)" } else { "" };
        keys.push(format!("{key:?}{note}"));
    });
    keys.sort();
    if keys.len() > LISTED_KEYS {
        keys.truncate(LISTED_KEYS);
        keys.push("...".to_owned());
    }
    keys.join(", ")
}
