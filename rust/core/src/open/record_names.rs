//! What the names of record files say: shard numbers, and which files only accompany the data.

use std::collections::{BTreeMap, BTreeSet};

use crate::records::CACHE_SUFFIX;
use crate::store::{self, Location};
use crate::{Cause, Error};

/// Suffixes of indexes, checksums, descriptions and our own caches.
const SIDE_SUFFIXES: &[&str] = &[
    ".crc",
    ".csv",
    ".idx",
    ".index",
    ".json",
    ".log",
    ".md",
    ".md5",
    ".meta",
    ".pb",
    ".pbtxt",
    ".sha256",
    ".tfindex",
    CACHE_SUFFIX,
    ".tpindex",
    ".txt",
    ".yaml",
    ".yml",
];
const TEMPORARY_SUFFIXES: &[&str] = &[".bak", ".crdownload", ".gstmp", ".partial", ".tmp", "~"];
const SIDE_NAMES: &[&str] = &["checkpoint", "LICENSE", "README"];

pub fn is_side_file(file: &Location) -> bool {
    let name = file.name().to_string_lossy();
    let is_marker = (name.starts_with('_') && !name.contains(".tfrecord")) || name.ends_with("_$folder$");
    is_marker || SIDE_NAMES.contains(&&*name) || SIDE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether the file is named as a backup, or as a download or copy that is under way.
pub fn is_temporary(file: &Location) -> bool {
    let name = file.name().to_string_lossy();
    TEMPORARY_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// The location without its digits, which is the same for `part-0` and `part-17`.
pub fn family(file: &Location) -> Location {
    file.with_name(file.name().to_string_lossy().replace(|letter: char| letter.is_ascii_digit(), ""))
}

/// A name of the form `<base>-<number>-of-<count><suffix>`, with any number of digits.
struct ShardName {
    base: String,
    number: u64,
    digits: usize,
    count: String,
    suffix: String,
}

impl ShardName {
    fn parse(file: &Location) -> Option<Self> {
        let (before, after) = file.name().to_str()?.rsplit_once("-of-")?;
        let base = before.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let suffix = after.trim_start_matches(|letter: char| letter.is_ascii_digit());
        Some(Self {
            base: base.to_owned(),
            number: before[base.len()..].parse().ok()?,
            digits: before.len() - base.len(),
            count: after[..after.len() - suffix.len()].to_owned(),
            suffix: suffix.to_owned(),
        })
    }

    /// Shards that were compressed one by one are still one set.
    fn plain_suffix(&self) -> &str {
        self.suffix.trim_end_matches(".gz")
    }

    fn with_number(&self, number: u64) -> String {
        format!("{}{number:0digits$}-of-{}{}", self.base, self.count, self.suffix, digits = self.digits)
    }
}

/// An error for each set among these files that lacks a shard, or that mixes two saves.
pub fn incomplete_sets(files: &[Location]) -> Vec<Error> {
    let mut by_count: BTreeMap<(Location, String), Vec<ShardName>> = BTreeMap::new();
    for file in files {
        if let Some(shard) = ShardName::parse(file).filter(|shard| shard.count.parse::<u64>().is_ok()) {
            let start = file.with_name(format!("{}*", shard.base));
            by_count.entry((start, shard.count.clone())).or_default().push(shard);
        }
    }
    let mut sets: BTreeMap<Location, Vec<ShardName>> = BTreeMap::new();
    for ((start, _), shards) in by_count {
        // Some writers end each shard's name in a hash.
        let numbers: BTreeSet<_> = shards.iter().map(|shard| shard.number).collect();
        let suffixes: BTreeSet<_> = shards.iter().map(ShardName::plain_suffix).collect();
        let has_own_suffixes = suffixes.len() > 1 && numbers.len() == shards.len();
        for shard in shards {
            let pattern =
                if has_own_suffixes { start.clone() } else { start.with_suffix(shard.plain_suffix()) };
            sets.entry(pattern).or_default().push(shard);
        }
    }
    sets.iter().filter_map(|(pattern, shards)| check_set(pattern, shards)).collect()
}

/// A file that lies beside shards of its own name, as when a data set was written both ways.
pub fn whole_beside_shards(files: &[Location]) -> Option<&Location> {
    let whole_of = |file: &Location| {
        let shard = ShardName::parse(file)?;
        Some(file.with_name(format!("{}{}", shard.base.strip_suffix('-')?, shard.suffix)))
    };
    let wholes: BTreeSet<_> = files.iter().filter_map(whole_of).collect();
    files.iter().find(|file| wholes.contains(file))
}

fn check_set(pattern: &Location, shards: &[ShardName]) -> Option<Error> {
    let first = &shards[0];
    let two_saves = |error: Error| Some(error.because(Cause::TwoSaves).in_file(pattern.path()));
    if let Some(other) = shards.iter().find(|shard| shard.count != first.count) {
        let counts = format!("-of-{} and -of-{}", first.count, other.count);
        return two_saves(err!(
            InvalidArgument,
            "there are shards of two sets, {counts}: pass a glob for one"
        ));
    }
    let mut numbers: Vec<u64> = shards.iter().map(|shard| shard.number).collect();
    numbers.sort_unstable();
    if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
        return two_saves(err!(
            InvalidArgument,
            "shard {} is there twice: pass a glob for one copy",
            pair[0]
        ));
    }
    let count: u64 = first.count.parse().ok()?;
    // Some writers number their shards from one.
    let starts_at_one = numbers[0] > 0 && numbers.last() == Some(&count);
    let expected = if starts_at_one { 1..count.saturating_add(1) } else { 0..count };
    let present = numbers.iter().filter(|number| expected.contains(number)).count() as u64;
    let missing = expected.into_iter().find(|number| numbers.binary_search(number).is_err())?;
    Some(missing_shard(&pattern.with_name(first.with_number(missing)), count - present, count))
}

/// `first` is one of `absent` shards of `count` that are not there.
pub fn missing_shard(first: &Location, absent: u64, count: u64) -> Error {
    let mut error = store::missing_shard();
    if absent > 1 {
        error = error.noting(format!("{absent} of the {count} shards are missing"));
    }
    error.in_file(first.path())
}
