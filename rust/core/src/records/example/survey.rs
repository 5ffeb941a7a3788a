//! Finds which features a set of records has, with their kinds and lengths.

use std::collections::BTreeMap;

use super::feature::{self, Kind, Unreadable};
use super::keys::KeyTable;
use super::layout::{FEATURES, ITEM, KEY, LISTS, VALUE};
use super::usual;
use crate::encoding::wire::{self, Fields, Malformed, Value};

#[derive(Default)]
pub struct Survey {
    pub records: u64,
    /// How many records are not Examples.
    pub others: u64,
    keys: KeyTable,
    /// Two for each key: as a plain feature, and as a feature list.
    tallies: Vec<Tally>,
    /// The entries of the current record, each with its index in `tallies`.
    entries: Vec<(usize, Seen)>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    seen: Seen,
    /// The last record that had an entry for it, counting from one. Zero if none had.
    last_record: u64,
}

/// What a survey has seen of one feature.
#[derive(Clone, Copy)]
pub struct Seen {
    /// How many records have it.
    pub records: u64,
    /// A bit for each kind, by its number.
    kinds: u8,
    fewest: usize,
    most: usize,
}

impl Default for Seen {
    fn default() -> Self {
        Self { records: 0, kinds: 0, fewest: usize::MAX, most: 0 }
    }
}

impl Seen {
    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        Kind::ALL.into_iter().filter(|&kind| self.kinds & 1 << kind as u8 != 0)
    }

    /// The fewest and most values in a record or, for a feature list, in a step.
    pub fn lengths(&self) -> Option<(usize, usize)> {
        (self.fewest <= self.most).then_some((self.fewest, self.most))
    }

    /// Describes the values of one record or step. `kind` is `None` if the feature is unset.
    #[inline]
    fn row(kind: Option<Kind>, len: usize) -> Self {
        Self { records: 1, kinds: kind.map_or(0, |kind| 1 << kind as u8), fewest: len, most: len }
    }

    #[inline]
    fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.kinds |= other.kinds;
        self.fewest = self.fewest.min(other.fewest);
        self.most = self.most.max(other.most);
    }
}

impl Survey {
    pub fn add(&mut self, payload: &[u8]) {
        self.records += 1;
        self.entries.clear();
        if self.read_entries(payload).is_err() {
            self.others += 1;
            return;
        }
        // Go backwards: if a key occurs twice, the last entry wins.
        for (index, seen) in self.entries.iter().rev() {
            if let Some(tally) = self.tallies.get_mut(*index)
                && tally.last_record != self.records
            {
                tally.last_record = self.records;
                tally.seen.merge(seen);
            }
        }
    }

    /// Adds the survey of other records.
    pub fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.others += other.others;
        for (sequence, name, seen) in other.found() {
            let index = self.tally_index(sequence, name, name);
            if let Some(tally) = self.tallies.get_mut(index) {
                tally.last_record = self.records;
                tally.seen.merge(seen);
            }
        }
    }

    /// The features that were seen, keyed by whether each is a feature list and by its name.
    pub fn features(&self) -> BTreeMap<(bool, String), Seen> {
        let mut features = BTreeMap::<_, Seen>::new();
        for (sequence, name, seen) in self.found() {
            features.entry((sequence, String::from_utf8_lossy(name).into_owned())).or_default().merge(seen);
        }
        features
    }

    fn found(&self) -> impl Iterator<Item = (bool, &[u8], &Seen)> {
        let names = self.keys.names().flat_map(|name| [(false, name), (true, name)]);
        let found = names.zip(&self.tallies).filter(|(_, tally)| tally.last_record > 0);
        found.map(|((sequence, name), tally)| (sequence, name, &tally.seen))
    }

    /// The index of a key's tally, which is added if it is new. `key` lies within `message`.
    #[inline(always)]
    fn tally_index(&mut self, sequence: bool, message: &[u8], key: &[u8]) -> usize {
        let number = self.keys.find_within(message, key).unwrap_or_else(|| {
            self.tallies.extend([Tally::default(); 2]);
            self.keys.add(key)
        });
        2 * number + usize::from(sequence)
    }

    /// Fills `entries` from one Example. Unlike the parser, it rejects unknown fields: otherwise any protobuf
    /// message would be accepted as an Example.
    fn read_entries(&mut self, example: &[u8]) -> Result<(), Unreadable> {
        for field in Fields(example) {
            let (section @ (FEATURES | LISTS), Value::Bytes(map)) = field? else {
                return Err(Unreadable::Malformed);
            };
            let sequence = section == LISTS;
            for entry in Fields(map) {
                let (ITEM, Value::Bytes(entry)) = entry? else { return Err(Unreadable::Malformed) };
                let usual = if sequence { None } else { read_usual_entry(entry, example) };
                let (key, seen) = match usual {
                    Some(read) => read,
                    None => read_any_entry(entry, sequence)?,
                };
                let index = self.tally_index(sequence, example, key);
                feature::reserve(&mut self.entries, 1)?;
                self.entries.push((index, seen));
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn read_usual_entry<'a>(entry: &'a [u8], example: &[u8]) -> Option<(&'a [u8], Seen)> {
    let (key, rest) = wire::split_first(entry, KEY)?;
    let (kind, list) = usual::list(rest)?;
    Some((key, Seen::row(Some(kind), usual::count(kind, list, example)?)))
}

#[inline(never)]
fn read_any_entry(entry: &[u8], sequence: bool) -> Result<(&[u8], Seen), Unreadable> {
    let key = wire::last(entry, KEY)?.unwrap_or_default();
    let value = wire::last(entry, VALUE)?;
    // Reject a list of Examples, such as TF-Ranking's. It has an Example's fields one level deeper.
    if value.is_none() && is_map_entry(key) {
        return Err(Unreadable::Malformed);
    }
    // An unset plain feature counts as absent. Its length of zero is kept, so that it is not inferred to be a
    // scalar.
    if !sequence {
        let row = read_row(wire::repeated(entry, VALUE))?;
        return Ok((key, if row.kinds == 0 { Seen { records: 0, ..row } } else { row }));
    }
    let mut steps = Seen::default();
    for list in wire::repeated(entry, VALUE) {
        for step in wire::repeated(list?, ITEM) {
            steps.merge(&read_row(std::iter::once(step))?);
        }
    }
    Ok((key, Seen { records: 1, ..steps }))
}

fn is_map_entry(bytes: &[u8]) -> bool {
    let has = |number| matches!(wire::last(bytes, number), Ok(Some(_)));
    has(KEY) && has(VALUE)
}

fn read_row<'a>(
    parts: impl Iterator<Item = Result<&'a [u8], Malformed>> + Clone,
) -> Result<Seen, Unreadable> {
    match feature::decode_any(parts)? {
        Some((kind, values)) => Ok(Seen::row(Some(kind), values.count())),
        None => Ok(Seen::row(None, 0)),
    }
}
