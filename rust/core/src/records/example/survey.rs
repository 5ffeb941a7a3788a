//! Finds which features a set of records has, for someone who does not know them yet.

use std::collections::{BTreeMap, BTreeSet};

use super::feature::{self, Kind, Unreadable};
use super::{FEATURES, ITEM, LISTS, VALUE};
use crate::encoding::wire::{self, Fields, Value};
use crate::io::Bytes;

#[derive(Default)]
pub struct Survey {
    /// By whether it is a feature list, and name.
    pub features: BTreeMap<(bool, String), Seen>,
    pub records: u64,
    /// Records that are no Example.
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

/// The kind and count of each row of a feature: one row, or one a step.
type Rows = Vec<Option<(Kind, usize)>>;

impl Survey {
    pub fn add(&mut self, payload: &Bytes) {
        self.records += 1;
        let Ok(features) = describe(payload) else {
            self.others += 1;
            return;
        };
        for ((sequence, key), rows) in features {
            let seen =
                self.features.entry((sequence, String::from_utf8_lossy(key).into_owned())).or_default();
            seen.records += u64::from(sequence || rows.iter().all(Option::is_some));
            for row in rows.into_iter().filter(|row| sequence || row.is_some()) {
                seen.kinds.extend(row.map(|(kind, _)| kind));
                let len = row.map_or(0, |(_, len)| len);
                seen.lengths =
                    Some(seen.lengths.map_or((len, len), |(fewest, most)| (fewest.min(len), most.max(len))));
            }
        }
    }
}

/// Stricter than parsing: any message at all passes for an Example with unknown fields.
fn describe(payload: &Bytes) -> Result<BTreeMap<(bool, &[u8]), Rows>, Unreadable> {
    for field in Fields(payload) {
        let (FEATURES | LISTS, Value::Bytes(map)) = field? else { return Err(Unreadable::Malformed) };
        if !Fields(map).all(|entry| matches!(entry, Ok((ITEM, Value::Bytes(_))))) {
            return Err(Unreadable::Malformed);
        }
    }
    let mut entries = BTreeMap::new();
    feature::for_each_entry(payload, |sequence, key, entry| _ = entries.insert((sequence, key), entry))?;
    let count =
        |found: Option<(Kind, crate::records::Values)>| found.map(|(kind, values)| (kind, values.count()));
    let rows = |sequence: bool, entry| -> Result<Rows, Unreadable> {
        if !sequence {
            return Ok(vec![count(feature::decode_any(wire::repeated(entry, VALUE), payload)?)]);
        }
        let steps = wire::repeated(wire::last(entry, VALUE)?.unwrap_or_default(), ITEM);
        steps.map(|step| Ok(count(feature::decode_any(std::iter::once(step), payload)?))).collect()
    };
    entries.into_iter().map(|(key, entry)| Ok((key, rows(key.0, entry)?))).collect()
}
