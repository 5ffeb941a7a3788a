//! V2 checkpoints (bundles): `<prefix>.index`, a table of `BundleEntry`, and the tensors' bytes end
//! to end in `<prefix>.data-<shard>-of-<count>`.

mod index;
mod merge;
mod publish;
mod read;
mod write;

use std::path::{Path, PathBuf};

pub(super) use merge::{merge, part_path};
pub(super) use publish::{publish, remove};
pub use read::{open, read};
pub(super) use write::BundleWriter;

use super::shards;
use crate::io::paths::with_suffix;

pub const INDEX_SUFFIX: &str = ".index";
const DATA_SUFFIX: &str = ".data";

pub fn index_path(prefix: &Path) -> PathBuf {
    with_suffix(prefix, INDEX_SUFFIX)
}

pub fn data_path(prefix: &Path, shard: u32, count: u32) -> PathBuf {
    shards::path(&with_suffix(prefix, DATA_SUFFIX), shard, count)
}

/// The prefix, if `path` is named as one of a bundle's files.
pub fn prefix_of(path: &Path) -> Option<PathBuf> {
    let shard_base = shards::parse(path).map(|shard| shard.base);
    let (path, suffix) = shard_base.as_deref().map_or((path, INDEX_SUFFIX), |base| (base, DATA_SUFFIX));
    (path.extension()? == suffix.trim_start_matches('.')).then(|| path.with_extension(""))
}
