//! The names of a checkpoint's files.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::store::paths::{self, with_suffix};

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

pub const INDEX_SUFFIX: &str = ".index";
pub const DATA_SUFFIX: &str = ".data";

pub fn index_path(prefix: &Path) -> PathBuf {
    with_suffix(prefix, INDEX_SUFFIX)
}

pub fn data_path(prefix: &Path, shard: u32, count: u32) -> PathBuf {
    path(&with_suffix(prefix, DATA_SUFFIX), shard, count)
}

/// The prefix, if `path` is named as one of a bundle's files.
pub fn prefix_of(path: &Path) -> Option<PathBuf> {
    let shard_base = parse(path).map(|shard| shard.base);
    let (path, suffix) = shard_base.as_deref().map_or((path, INDEX_SUFFIX), |base| (base, DATA_SUFFIX));
    (path.extension()? == suffix.trim_start_matches('.')).then(|| path.with_extension(""))
}

pub const PART_SUFFIX: &str = ".part";

pub fn part_path(prefix: &Path, shard: u32, count: u32) -> PathBuf {
    path(&with_suffix(prefix, PART_SUFFIX), shard, count)
}
