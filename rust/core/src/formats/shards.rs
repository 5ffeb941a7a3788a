//! Sets of files named `<base>-00001-of-00003`, and the check that completes a sharded save.

use std::path::{Path, PathBuf};

use super::{ReadOptions, Reader, Target, v2};
use crate::catalog::Catalog;
use crate::io::paths;
use crate::{Context, Error, Result};

/// The names have room for five digits.
pub const MAX_SHARDS: u32 = 100_000;

pub struct Shard {
    pub base: PathBuf,
    pub number: u32,
    pub count: u32,
}

impl Shard {
    pub fn path(&self) -> PathBuf {
        path(&self.base, self.number, self.count)
    }
}

pub fn path(base: &Path, number: u32, count: u32) -> PathBuf {
    paths::with_suffix(base, &format!("-{number:05}-of-{count:05}"))
}

pub fn parse(file: &Path) -> Option<Shard> {
    let (rest, count) = file.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (base, number) = rest.rsplit_once('-')?;
    let shard =
        Shard { base: file.with_file_name(base), number: number.parse().ok()?, count: count.parse().ok()? };
    (shard.number < shard.count && shard.count <= MAX_SHARDS && shard.path() == file).then_some(shard)
}

/// The shards of `base` that exist, of any count.
pub fn list(base: &Path) -> Result<Vec<Shard>> {
    let siblings = paths::list(paths::folder_of(base), base.file_name().unwrap_or_default())?;
    Ok(siblings.iter().filter_map(|file| parse(file)).filter(|shard| shard.base == base).collect())
}

/// The count of a set that has all its shards and no others.
pub fn require_complete(shards: &[Shard]) -> Result<u32> {
    let count = shards.first().map_or(0, |shard| shard.count);
    if let Some(other) = shards.iter().find(|shard| shard.count != count) {
        return Err(err!(
            InvalidArgument,
            "there are shards of two saves, one of {count} and one of {}",
            other.count
        ));
    }
    let missing =
        (0..count).filter(|number| shards.binary_search_by_key(number, |shard| shard.number).is_err());
    let (first, absent) = (missing.take(8).collect::<Vec<_>>(), count as usize - shards.len());
    ensure!(
        absent == 0,
        DataLoss,
        "{absent} of {count} shards are missing or unfinished, among them {first:?}"
    );
    Ok(count)
}

/// Checks that the shards of a save make up every tensor exactly, and that their bytes are there.
pub fn check_set(catalog: &Catalog, path: &Path) -> Result<()> {
    for entry in catalog.all()? {
        // Slices that clash are the writers' mistake rather than damage.
        let clash =
            entry.require_readable().and_then(|()| entry.require_disjoint()).map_err(|error| match error {
                Error::DataLoss(message) => Error::InvalidArgument(message),
                other => other,
            });
        clash.and_then(|()| entry.require_cover()).in_tensor(&entry.name).in_file(path)?;
        for piece in &entry.pieces {
            let stored = piece.stored(entry)?;
            stored.blame(&entry.name, stored.source.require(&stored.range))?;
        }
    }
    Ok(())
}

/// Completes a save by several writers. Calling it again only checks the result.
pub fn merge_shards(path: &Path) -> Result<()> {
    let path = paths::absolute(path)?;
    let path = v2::prefix_of(&path).unwrap_or(path);
    if v2::merge(&path)? {
        return Ok(());
    }
    let options = ReadOptions { verify: true, mmap: true };
    check_set(Reader::open(&Target::locate(&path, None)?, options)?.catalog()?, &path)
}
