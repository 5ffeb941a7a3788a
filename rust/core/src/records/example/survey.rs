//! Finds which features a set of records has, for someone who does not know them yet.

use std::collections::{BTreeMap, BTreeSet};

use super::feature::{self, Kind, Unreadable};
use super::layout::{FEATURES, ITEM, LISTS, VALUE};
use crate::encoding::wire::{self, Fields, Malformed, Value};

#[derive(Default)]
pub struct Survey {
    /// The key is whether the feature is a feature list, and its name.
    pub features: BTreeMap<(bool, String), Seen>,
    pub records: u64,
    /// How many records are not Examples.
    pub others: u64,
}

#[derive(Default)]
pub struct Seen {
    pub kinds: BTreeSet<Kind>,
    /// How many records have it.
    pub records: u64,
    /// The fewest and most values in a record or, for a feature list, in a step.
    pub lengths: Option<(usize, usize)>,
}

/// What one record has under one key.
struct Entry<'a> {
    sequence: bool,
    key: &'a [u8],
    /// One row for a plain feature, or one for each step of a feature list.
    rows: Vec<Row>,
}

struct Row {
    /// `None` if the row is unset.
    kind: Option<Kind>,
    len: usize,
}

impl Survey {
    pub fn add(&mut self, payload: &[u8]) {
        self.records += 1;
        let Ok(entries) = read_entries(payload) else {
            self.others += 1;
            return;
        };
        for entry in entries {
            let name = String::from_utf8_lossy(entry.key).into_owned();
            let seen = self.features.entry((entry.sequence, name)).or_default();
            seen.add(&entry);
        }
    }
}

impl Seen {
    fn add(&mut self, entry: &Entry) {
        // An unset plain feature counts as absent, but an unset step counts as a step of no values.
        if !entry.sequence && entry.rows.iter().all(|row| row.kind.is_none()) {
            return;
        }
        self.records += 1;
        for row in &entry.rows {
            if let Some(kind) = row.kind {
                self.kinds.insert(kind);
            }
            let (fewest, most) = self.lengths.unwrap_or((row.len, row.len));
            self.lengths = Some((fewest.min(row.len), most.max(row.len)));
        }
    }
}

fn read_entries(payload: &[u8]) -> Result<Vec<Entry<'_>>, Unreadable> {
    require_only_known_fields(payload)?;

    // Of the entries with one key, the last counts.
    let mut messages = BTreeMap::new();
    feature::for_each_entry(payload, |sequence, key, message| {
        messages.insert((sequence, key), message);
    })?;

    let mut entries = Vec::new();
    for ((sequence, key), message) in messages {
        let mut rows = Vec::new();
        if sequence {
            let steps = wire::last(message, VALUE)?.unwrap_or_default();
            for step in wire::repeated(steps, ITEM) {
                rows.push(read_row(std::iter::once(step))?);
            }
        } else {
            rows.push(read_row(wire::repeated(message, VALUE))?);
        }
        entries.push(Entry { sequence, key, rows });
    }
    Ok(entries)
}

/// The parser skips unknown fields. A survey must not, or any message at all would pass for an Example.
fn require_only_known_fields(example: &[u8]) -> Result<(), Malformed> {
    for field in Fields(example) {
        let (FEATURES | LISTS, Value::Bytes(map)) = field? else { return Err(Malformed) };
        for entry in Fields(map) {
            let (ITEM, Value::Bytes(_)) = entry? else { return Err(Malformed) };
        }
    }
    Ok(())
}

fn read_row<'a>(parts: impl Iterator<Item = Result<&'a [u8], Malformed>> + Clone) -> Result<Row, Unreadable> {
    match feature::decode_any(parts)? {
        Some((kind, values)) => Ok(Row { kind: Some(kind), len: values.count() }),
        None => Ok(Row { kind: None, len: 0 }),
    }
}
