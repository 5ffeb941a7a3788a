//! Where a writer's files go, and what they may replace there.

use std::path::{Path, PathBuf};

use super::bundle;
use super::options::WriteOptions;
use crate::formats::v2::BundleWriter;
use crate::formats::{Format, file_names as shards};
use crate::io::Source;
use crate::open::detect::{Kind, detect};
use crate::store::paths;
use crate::store::publish::{Folder, Staged};
use crate::{Error, Result};

pub fn check_target(path: &Path, options: WriteOptions) -> Result<PathBuf> {
    let format = options.format;
    ensure!(format != Format::Graph, InvalidArgument, "a graphdef can be read but not written");
    if let Some((shard, count)) = options.shard {
        let limit = shards::MAX_SHARDS - 1;
        ensure!(
            format.is_checkpoint(),
            InvalidArgument,
            "only checkpoints have shards, and this is a {format}"
        );
        ensure!(
            shard < count && count <= limit,
            InvalidArgument,
            "no shard {shard} of {count} (at most {limit})"
        );
    }
    let path = paths::absolute(path)?;
    // A bundle could sit beside a folder of its name, but whoever passes a folder means something else.
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(Error::io(&path, std::io::ErrorKind::IsADirectory));
    }
    // Any of a bundle's files stands for it, as in reading.
    Ok(shards::prefix_of(&path).filter(|_| format == Format::V2).unwrap_or(path))
}

/// The one file that a writer of any format but V2 makes.
pub fn file_path(path: &Path, options: WriteOptions) -> PathBuf {
    options.shard.map_or_else(|| path.to_owned(), |(shard, count)| shards::path(path, shard, count))
}

/// A sharded writer never overwrites, so that shards of two saves cannot mix.
pub fn require_unused(path: &Path, options: WriteOptions) -> Result<()> {
    let Some((shard, count)) = options.shard else { return Ok(()) };
    let own = [
        shards::data_path(path, shard, count),
        shards::part_path(path, shard, count),
        shards::path(path, shard, count),
    ];
    let mut taken =
        [shards::index_path(path), path.to_owned()].into_iter().chain(own).find(|file| file.exists());
    // One writer of the set looks for other sets. All of them listing the folder would be quadratic.
    if taken.is_none() && shard == 0 {
        let is_other = |other: &&shards::Shard| other.count != count || options.format != Format::V1;
        taken = shards::list(path)?.iter().find(is_other).map(shards::Shard::path);
    }
    let Some(taken) = taken else { return Ok(()) };
    let (taken, path) = (taken.display(), path.display());
    Err(err!(
        InvalidArgument,
        "{taken} exists, and a sharded save never overwrites: choose another path, or remove the earlier save \
         ({path}.index, {path}.data-*, {path}.part-*; for V1, {path}-*-of-*)"
    ))
}

pub fn publish_bundle(bundle: BundleWriter, prefix: &Path, options: WriteOptions) -> Result<()> {
    let bundle = bundle.finish()?;
    let count = options.shard.map_or(bundle.data.len() as u32, |(_, count)| count);
    let index = bundle.stage_index(count, options.durable)?;
    let folder = Folder::lock(prefix, options.durable)?;
    let Some((shard, _)) = options.shard else {
        bundle::publish(&folder, bundle, index)?;
        if is_v1(prefix) {
            folder.remove(prefix)?;
        }
        return remove_v1_shards(&folder, prefix);
    };
    require_unused(prefix, options)?;
    bundle
        .data
        .into_iter()
        .try_for_each(|data| folder.publish(data, &shards::data_path(prefix, shard, count)))?;
    folder.publish(index, &shards::part_path(prefix, shard, count))
}

/// Publishes a single file, then removes the checkpoints that also answer to its path.
pub fn publish_file(staged: Staged, path: &Path, format: Format, durable: bool) -> Result<()> {
    let folder = Folder::lock(path, durable)?;
    folder.publish(staged, path)?;
    bundle::remove(&folder, path)?;
    if format == Format::V1 { remove_v1_shards(&folder, path) } else { Ok(()) }
}

fn remove_v1_shards(folder: &Folder, base: &Path) -> Result<()> {
    let files = shards::list(base)?.into_iter().map(|shard| shard.path());
    files.filter(|file| is_v1(file)).try_for_each(|file| folder.remove(&file))
}

pub fn is_v1(path: &Path) -> bool {
    matches!(Source::file(path, false).and_then(|source| detect(&source)), Ok(Kind::Tensors(Format::V1)))
}
