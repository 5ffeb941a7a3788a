//! Parses Examples straight into columns.

use std::ops::Range;

use super::feature::{self, Kind, Unreadable};
use super::layout::{ITEM, VALUE};
use crate::encoding::wire::{self, Malformed};
use crate::io::Bytes;
use crate::records::batch::{Batch, Column, Values};
use crate::{Error, Result};

/// The most keys that an error message lists.
const LISTED_KEYS: usize = 20;
/// The most values that a column reserves room for before any is parsed.
const MAX_RESERVED_VALUES: usize = 1 << 20;

pub struct Feature {
    pub name: String,
    pub kind: Kind,
    /// How many values a record, or a step, must have. Without it any number will do.
    pub len: Option<usize>,
    /// Stands in for an absent feature or step.
    pub default: Option<Values>,
    /// Whether it is a SequenceExample's feature list.
    pub sequence: bool,
}

pub struct Schema {
    features: Vec<Feature>,
    /// Each feature's `search_key` and position, sorted.
    lookup: Vec<(u64, usize)>,
}

/// Packs a key's last six bytes and its length into a number. That is cheap to compute and to
/// compare, and nearly always enough to tell two keys apart.
#[inline]
fn search_key(key: &[u8]) -> u64 {
    let mut tail = 0;
    for &byte in key.iter().rev().take(6) {
        tail = tail << 8 | u64::from(byte);
    }
    let len = key.len() as u64 & 0xffff;
    tail << 16 | len
}

impl Schema {
    /// Each feature must have a name of its own.
    pub fn new(features: Vec<Feature>) -> Self {
        let mut lookup = Vec::with_capacity(features.len());
        for (position, feature) in features.iter().enumerate() {
            lookup.push((search_key(feature.name.as_bytes()), position));
        }
        lookup.sort_unstable();
        Self { features, lookup }
    }

    /// A parser for about this many records.
    pub fn parser<'a>(&'a self, records: usize) -> Parser<'a> {
        let columns = self.features.iter().map(|feature| feature.empty_column(records)).collect();
        Parser { schema: self, batch: Batch { len: 0, columns }, entries: Vec::new() }
    }

    /// The feature with this name, and its position.
    #[inline]
    fn find(&self, key: &[u8]) -> Option<(usize, &Feature)> {
        let wanted = search_key(key);
        let first = self.lookup.partition_point(|&(known, _)| known < wanted);
        for &(known, position) in self.lookup.get(first..)? {
            if known != wanted {
                break;
            }
            let feature = self.features.get(position)?;
            if feature.name.as_bytes() == key {
                return Some((position, feature));
            }
        }
        None
    }
}

pub struct Parser<'a> {
    schema: &'a Schema,
    batch: Batch,
    /// For each feature, what the present record has under its name.
    entries: Vec<Entry<'a>>,
}

/// What a record has under a feature's name.
#[derive(Clone, Copy)]
enum Entry<'a> {
    Absent,
    /// Only a feature list where a plain feature is wanted, or the reverse.
    InOtherSection,
    /// The bytes of the map entry.
    Found(&'a [u8]),
}

/// Why a record does not fit a feature. It is cheap to return from the hot loop; `explain` makes the message.
enum Mismatch {
    Unreadable(Unreadable),
    Missing,
    InOtherSection,
    Kind(Kind),
    Len(usize),
}

impl<T: Into<Unreadable>> From<T> for Mismatch {
    fn from(cause: T) -> Self {
        Self::Unreadable(cause.into())
    }
}

impl<'a> Parser<'a> {
    /// Adds the Example at `payload` of `record`. After an error only `finish` may follow.
    pub fn push(&mut self, record: &'a Bytes, payload: Range<usize>) -> Result<()> {
        let schema = self.schema;
        let example = record.get(payload).unwrap_or_default();

        self.entries.clear();
        self.entries.resize(schema.features.len(), Entry::Absent);
        feature::for_each_entry(example, |sequence, key, entry| {
            let Some((position, feature)) = schema.find(key) else { return };
            let Some(slot) = self.entries.get_mut(position) else { return };
            if sequence == feature.sequence {
                *slot = Entry::Found(entry);
            } else if matches!(slot, Entry::Absent) {
                *slot = Entry::InOtherSection;
            }
        })
        .map_err(|_| not_an_example())?;

        let columns = schema.features.iter().zip(&mut self.batch.columns);
        for ((feature, column), &entry) in columns.zip(&self.entries) {
            if let Err(mismatch) = feature.append(entry, record, column) {
                return Err(feature.explain(mismatch, example));
            }
        }
        self.batch.len += 1;
        Ok(())
    }

    /// The records that were added whole. Whatever a failed `push` left in the columns is dropped.
    pub fn finish(mut self) -> Batch {
        for (feature, column) in self.schema.features.iter().zip(&mut self.batch.columns) {
            let mut rows = self.batch.len;
            for offsets in &mut column.offsets {
                offsets.truncate(rows + 1);
                rows = offsets.last().map_or(0, |&end| end as usize);
            }
            column.values.truncate(rows * feature.len.unwrap_or(1));
        }
        self.batch
    }
}

impl Feature {
    fn empty_column(&self, records: usize) -> Column {
        let mut values = self.kind.no_values();
        let expected_values = self.len.unwrap_or(0).saturating_mul(records);
        values.reserve(expected_values.min(MAX_RESERVED_VALUES));

        let mut offsets = Vec::new();
        if self.sequence {
            // Where each record's steps end.
            offsets.push(vec![0]);
        }
        if self.len.is_none() {
            // Where each row's values end.
            offsets.push(vec![0]);
        }
        Column { values, offsets }
    }

    /// Appends what one record holds of this feature.
    #[inline]
    fn append(&self, entry: Entry, record: &Bytes, column: &mut Column) -> Result<(), Mismatch> {
        let entry = match entry {
            Entry::Found(bytes) => Some(bytes),
            Entry::Absent => None,
            Entry::InOtherSection => return Err(Mismatch::InOtherSection),
        };
        let parts = wire::repeated(entry.unwrap_or_default(), VALUE);
        if !self.sequence {
            return self.append_row(parts, record, column);
        }
        if entry.is_none() && self.len.is_some() && self.default.is_none() {
            return Err(Mismatch::Missing);
        }
        let mut steps = 0;
        for list in parts {
            for step in wire::repeated(list?, ITEM) {
                self.append_row(std::iter::once(step), record, column)?;
                steps += 1;
            }
        }
        if let Some(offsets) = column.offsets.first_mut() {
            let earlier_steps = offsets.last().copied().unwrap_or(0);
            offsets.push(earlier_steps + steps);
        }
        Ok(())
    }

    /// Appends one row: the values of a plain feature, or of one step of a feature list.
    #[inline]
    fn append_row<'a>(
        &self,
        parts: impl Iterator<Item = Result<&'a [u8], Malformed>>,
        record: &Bytes,
        column: &mut Column,
    ) -> Result<(), Mismatch> {
        let start = column.values.count();
        let found = feature::decode(parts, self.kind, record, &mut column.values)?;
        if let Some(kind) = found {
            if kind != self.kind {
                return Err(Mismatch::Kind(kind));
            }
        } else if let Some(default) = &self.default {
            column.values.extend(default).map_err(|_| Unreadable::OutOfMemory)?;
        } else if self.len.is_some() {
            return Err(Mismatch::Missing);
        }

        let end = column.values.count();
        if let Some(len) = self.len {
            if end - start != len {
                return Err(Mismatch::Len(end - start));
            }
        } else if let Some(offsets) = column.offsets.last_mut() {
            feature::reserve(offsets, 1)?;
            offsets.push(end as i64);
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, mismatch: Mismatch, example: &[u8]) -> Error {
        let name = &self.name;
        match mismatch {
            Mismatch::Unreadable(Unreadable::Malformed) => not_an_example().at(format!("feature {name:?}")),
            Mismatch::Unreadable(Unreadable::OutOfMemory) => {
                err!(OutOfMemory, "feature {name:?} has more values than fit in memory")
            }
            Mismatch::Kind(found) => {
                err!(InvalidArgument, "feature {name:?} holds {}, not {}", found.name(), self.kind.name())
            }
            Mismatch::Len(found) => {
                let len = self.len.unwrap_or(0);
                err!(
                    InvalidArgument,
                    "feature {name:?} has {found} values, but its shape needs {len} (shape=None takes any number)"
                )
            }
            Mismatch::InOtherSection if self.sequence => {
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

/// The first keys of an Example in sorted order, for a message.
fn list_keys(example: &[u8]) -> String {
    let mut keys = Vec::new();
    // `push` has walked these entries already, so this walk cannot fail.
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

fn not_an_example() -> Error {
    err!(Format, "not an Example message (without features=, records are read as bytes)")
}
