//! Puts a bundle in place, so that its prefix opens as the old content or the new at every moment.
//!
//! Old and new data files share their names when the shard counts agree, and then no order of
//! renames will do. But the count is part of those names. So the new data is first linked as shards
//! of n + 1, the last one empty, and an index that says n + 1 commits it. That frees the names of n
//! shards for the final bundle. TensorFlow restores every state on the way.

use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::formats::file_names::{self as shards, DATA_SUFFIX, PART_SUFFIX, data_path, index_path};
use crate::formats::v2::Bundle;
use crate::formats::v2::index::read_header;
use crate::io::{Output, Source};
use crate::store::paths::with_suffix;
use crate::store::publish::{Folder, Staged};
use crate::table::{Table, has_magic};

/// `index` is the bundle's own, for as many shards as it has.
pub fn publish(folder: &Folder, mut bundle: Bundle, index: Staged) -> Result<()> {
    let (count, durable) = (bundle.data.len() as u32, folder.is_durable());
    if live_count(&bundle.prefix)? == Some(count) {
        let mut links = bundle.data.iter().map(|data| data.duplicate(durable)).collect::<Result<Vec<_>>>()?;
        links.push(Output::create(&data_path(&bundle.prefix, count, count + 1), durable)?.finish()?);
        commit(folder, &bundle.prefix, links, bundle.stage_index(count + 1, durable)?)?;
    }
    commit(folder, &bundle.prefix, std::mem::take(&mut bundle.data), index)?;
    remove_parts(folder, &bundle.prefix)?;
    remove_data(folder, &bundle.prefix, Some(count))
}

/// Removes the bundle at `prefix`, if there is one.
pub fn remove(folder: &Folder, prefix: &Path) -> Result<()> {
    // A damaged index goes too, or it would hide the file that takes its place.
    if !live_index(prefix)?.map_or(Ok(false), |index| has_magic(&index))? {
        return Ok(());
    }
    folder.remove(&index_path(prefix))?;
    folder.sync()?;
    remove_data(folder, prefix, None)
}

fn commit(folder: &Folder, prefix: &Path, data: Vec<Staged>, index: Staged) -> Result<()> {
    let count = data.len() as u32;
    data.into_iter().zip(0..).try_for_each(|(file, shard)| file.publish(&data_path(prefix, shard, count)))?;
    folder.sync()?;
    folder.publish(index, &index_path(prefix))
}

fn live_index(prefix: &Path) -> Result<Option<Arc<Source>>> {
    let path = index_path(prefix);
    path.is_file().then(|| Source::file(&path, false)).transpose()
}

/// The shard count in the index that is there now, unless that is past reading.
fn live_count(prefix: &Path) -> Result<Option<u32>> {
    match live_index(prefix)?.map(|index| read_header(&Table::open(index)?)).transpose() {
        Err(error) if error.is_about_content() => Ok(None),
        header => Ok(header?.map(|header| header.shard_count as u32)),
    }
}

fn remove_data(folder: &Folder, prefix: &Path, kept_count: Option<u32>) -> Result<()> {
    let files = shards::list(&with_suffix(prefix, DATA_SUFFIX))?;
    files
        .iter()
        .filter(|file| Some(file.count) != kept_count)
        .try_for_each(|file| folder.remove(&file.path()))
}

pub fn remove_parts(folder: &Folder, prefix: &Path) -> Result<()> {
    shards::list(&with_suffix(prefix, PART_SUFFIX))?.iter().try_for_each(|part| folder.remove(&part.path()))
}
