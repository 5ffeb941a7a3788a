//! The names of a checkpoint's files.
//!
//! ```text
//! V1          <base>-00001-of-00003
//! V2          <prefix>.index   <prefix>.data-00001-of-00003
//! V2, until its shards are merged   <prefix>.part-00001-of-00003
//! ```

use crate::Result;
use crate::io::Listing;
use crate::store::Location;

/// The names have room for five digits.
pub const MAX_SHARDS: u32 = 100_000;

#[derive(Clone)]
pub struct Shard {
    pub base: Location,
    pub number: u32,
    pub count: u32,
}

impl Shard {
    pub fn parse(file: &Location) -> Option<Self> {
        let (rest, count) = file.name().to_str()?.rsplit_once("-of-")?;
        let (base, number) = rest.rsplit_once('-')?;
        let parsed =
            Self { base: file.with_name(base), number: number.parse().ok()?, count: count.parse().ok()? };
        let is_valid = parsed.number < parsed.count && parsed.count <= MAX_SHARDS;
        (is_valid && parsed.location().name() == file.name()).then_some(parsed)
    }

    /// The shards of `base` that exist, of any count.
    pub fn list(listing: &Listing, base: &Location) -> Result<Vec<Self>> {
        let shards = listing.extending(base)?.into_iter().filter_map(|file| Self::parse(&file));
        Ok(shards.filter(|shard| shard.base.name() == base.name()).collect())
    }

    pub fn location(&self) -> Location {
        shard(&self.base, self.number, self.count)
    }
}

pub fn shard(base: &Location, number: u32, count: u32) -> Location {
    base.with_suffix(&format!("-{number:05}-of-{count:05}"))
}

pub fn all_shards(base: &Location, count: u32) -> Vec<Location> {
    (0..count).map(|number| shard(base, number, count)).collect()
}

pub fn index(prefix: &Location) -> Location {
    prefix.with_suffix(".index")
}

pub fn data_base(prefix: &Location) -> Location {
    prefix.with_suffix(".data")
}

pub fn data(prefix: &Location, number: u32, count: u32) -> Location {
    shard(&data_base(prefix), number, count)
}

pub fn part_base(prefix: &Location) -> Location {
    prefix.with_suffix(".part")
}

pub fn part(prefix: &Location, number: u32, count: u32) -> Location {
    shard(&part_base(prefix), number, count)
}

/// The prefix, if `file` is named as a bundle's index or data.
pub fn prefix_of(file: &Location) -> Option<Location> {
    match Shard::parse(file) {
        Some(shard) => shard.base.without_extension("data"),
        None => file.without_extension("index"),
    }
}
