//! Parses Examples straight into columns.

use std::ops::Range;

use super::feature::{self, Kind, Unreadable};
use super::{ITEM, VALUE};
use crate::encoding::wire::{self, Malformed};
use crate::io::Bytes;
use crate::records::{Batch, Column, Values};
use crate::{Error, Result};

const LISTED_KEYS: usize = 20;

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

/// Cheap to compute and to compare, and nearly always enough to tell two keys apart.
#[inline]
fn search_key(sequence: bool, key: &[u8]) -> u64 {
    let tail = key.iter().rev().take(6).fold(0, |tail, &byte| tail << 8 | u64::from(byte));
    tail << 16 | (key.len() as u64 & 0x7fff) << 1 | u64::from(sequence)
}

impl Schema {
    pub fn new(features: Vec<Feature>) -> Self {
        let keys = features.iter().map(|feature| search_key(feature.sequence, feature.name.as_bytes()));
        let mut lookup: Vec<_> = keys.zip(0..).collect();
        lookup.sort_unstable();
        Self { features, lookup }
    }

    /// A parser for about this many records.
    pub fn parser<'a>(&'a self, records: usize) -> Parser<'a> {
        let column = |feature: &Feature| {
            let mut values = feature.kind.no_values();
            values.reserve(feature.len.unwrap_or(0).saturating_mul(records).min(1 << 20));
            Column {
                values,
                offsets: vec![vec![0]; usize::from(feature.sequence) + usize::from(feature.len.is_none())],
            }
        };
        Parser {
            schema: self,
            batch: Batch { len: 0, columns: self.features.iter().map(column).collect() },
            entries: Vec::new(),
        }
    }

    #[inline]
    fn position(&self, sequence: bool, key: &[u8]) -> Option<usize> {
        let wanted = search_key(sequence, key);
        let candidates = self.lookup.get(self.lookup.partition_point(|(known, _)| *known < wanted)..)?;
        let mut positions =
            candidates.iter().take_while(|(known, _)| *known == wanted).map(|(_, position)| *position);
        positions.find(|&position| {
            self.features.get(position).is_some_and(|feature| feature.name.as_bytes() == key)
        })
    }
}

pub struct Parser<'a> {
    schema: &'a Schema,
    batch: Batch,
    /// For each feature, its map entry in the present record.
    entries: Vec<Option<&'a [u8]>>,
}

/// Why a feature does not fit, as found in the hot loop. Words are made of it later.
enum Mismatch {
    Unreadable(Unreadable),
    Missing,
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
        let (schema, example) = (self.schema, record.get(payload).unwrap_or_default());
        self.entries.clear();
        self.entries.resize(schema.features.len(), None);
        let note = |sequence, key, entry| {
            if let Some(slot) =
                schema.position(sequence, key).and_then(|position| self.entries.get_mut(position))
            {
                *slot = Some(entry);
            }
        };
        feature::for_each_entry(example, note).map_err(|_| not_an_example())?;
        for ((feature, column), entry) in
            schema.features.iter().zip(&mut self.batch.columns).zip(&self.entries)
        {
            feature.append(*entry, record, column).map_err(|mismatch| feature.explain(mismatch, example))?;
        }
        self.batch.len += 1;
        Ok(())
    }

    /// The records that were added whole.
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
    #[inline]
    fn append(&self, entry: Option<&[u8]>, record: &Bytes, column: &mut Column) -> Result<(), Mismatch> {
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
            offsets.push(offsets.last().copied().unwrap_or(0) + steps);
        }
        Ok(())
    }

    #[inline]
    fn append_row<'a>(
        &self,
        parts: impl Iterator<Item = Result<&'a [u8], Malformed>>,
        record: &Bytes,
        column: &mut Column,
    ) -> Result<(), Mismatch> {
        let start = column.values.count();
        match (feature::decode(parts, self.kind, record, &mut column.values)?, &self.default) {
            (Some(kind), _) if kind != self.kind => return Err(Mismatch::Kind(kind)),
            (None, Some(default)) => column.values.extend(default),
            (None, None) if self.len.is_some() => return Err(Mismatch::Missing),
            _ => {}
        }
        let end = column.values.count();
        match (self.len, column.offsets.last_mut()) {
            (Some(len), _) if len != end - start => return Err(Mismatch::Len(end - start)),
            (None, Some(offsets)) => feature::grown(offsets, 1)?.push(end as i64),
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, mismatch: Mismatch, example: &[u8]) -> Error {
        let (name, kind) = (&self.name, self.kind.name());
        match mismatch {
            Mismatch::Unreadable(Unreadable::Malformed) => not_an_example().at(format!("feature {name:?}")),
            Mismatch::Unreadable(Unreadable::OutOfMemory) => {
                err!(OutOfMemory, "feature {name:?} has more values than fit in memory")
            }
            Mismatch::Kind(found) => {
                err!(InvalidArgument, "feature {name:?} holds {}, not {kind}", found.name())
            }
            Mismatch::Len(found) => {
                let len = self.len.unwrap_or(0);
                err!(
                    InvalidArgument,
                    "feature {name:?} has {found} values, but its shape needs {len} (shape=None takes any number)"
                )
            }
            Mismatch::Missing => {
                let mut keys = Vec::new();
                let _ = feature::for_each_entry(example, |sequence, key, _| {
                    keys.push(format!(
                        "{:?}{}",
                        String::from_utf8_lossy(key),
                        if sequence { " (sequence=True)" } else { "" }
                    ));
                });
                keys.sort();
                let more = if keys.len() > LISTED_KEYS { ", ..." } else { "" };
                keys.truncate(LISTED_KEYS);
                let keys = keys.join(", ");
                err!(
                    InvalidArgument,
                    "feature {name:?} is missing or unset, and has no default; the record has [{keys}{more}]"
                )
            }
        }
    }
}

fn not_an_example() -> Error {
    err!(Format, "not an Example message (without features=, records are read as bytes)")
}
