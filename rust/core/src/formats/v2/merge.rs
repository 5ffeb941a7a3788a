//! Joins the indexes of sharded writers into a bundle's one. No tensor bytes move.
//!
//! Each writer leaves its data file under its final name and, last, an index of its own entries as
//! `<prefix>.part-<shard>-of-<count>`. Until the joint index is there, nothing opens.

use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::path::{Path, PathBuf};

use prost::Message;

use super::index::{self, Entries};
use super::{data_path, index_path, read};
use crate::formats::shards::{self, Shard};
use crate::io::paths::with_suffix;
use crate::io::publish::Folder;
use crate::io::{Output, Source};
use crate::proto::BundleEntry;
use crate::table::Table;
use crate::{Context, Result};

const PART_SUFFIX: &str = ".part";

pub fn part_path(prefix: &Path, shard: u32, count: u32) -> PathBuf {
    shards::path(&with_suffix(prefix, PART_SUFFIX), shard, count)
}

/// Returns whether there were parts to merge.
pub fn merge(prefix: &Path) -> Result<bool> {
    let parts = shards::list(&with_suffix(prefix, PART_SUFFIX))?;
    let target = index_path(prefix);
    if parts.is_empty() {
        return Ok(false);
    }
    if target.exists() {
        // No writer starts beside an index, so these were left by a merge that was killed at its end.
        return remove_parts(&Folder::lock(prefix, true)?, prefix).map(|()| false);
    }
    let count = shards::require_complete(&parts).in_file(prefix)?;

    let mut entries = Entries::new();
    for part in parts.iter().map(Shard::path) {
        add_part(&mut entries, &part).in_file(&part)?;
    }
    let index = index::write(Output::create(&target, true)?, &entries, count)?;
    let data =
        |count| (0..count).map(|shard| Source::shard(&data_path(prefix, shard, count), false)).collect();
    shards::check_set(&read(&Source::file(index.path(), false)?, data)?, prefix)?;

    let folder = Folder::lock(prefix, true)?;
    folder.publish(index, &target)?;
    remove_parts(&folder, prefix).map(|()| true)
}

pub fn remove_parts(folder: &Folder, prefix: &Path) -> Result<()> {
    shards::list(&with_suffix(prefix, PART_SUFFIX))?.iter().try_for_each(|part| folder.remove(&part.path()))
}

fn add_part(entries: &mut Entries, part: &Path) -> Result<()> {
    Table::open(Source::file(part, false)?)?.for_each(|key, value| {
        if key.is_empty() {
            return Ok(());
        }
        let more = BundleEntry::decode(value)?;
        match entries.entry(key.to_vec()) {
            Vacant(slot) => drop(slot.insert(more)),
            Occupied(mut slot) => {
                let (entry, name) = (slot.get_mut(), String::from_utf8_lossy(key));
                let agrees = (entry.dtype, &entry.shape) == (more.dtype, &more.shape);
                ensure!(
                    agrees,
                    InvalidArgument,
                    "tensor {name:?} has another dtype or shape in an earlier shard"
                );
                let is_empty = more.shape.iter().flat_map(|shape| &shape.dims).any(|dim| dim.size == 0);
                // A slice that is there twice is found, and named, through its tensor.
                let may_repeat = index::is_slice_key(key) || entry.size + more.size == 0 || is_empty;
                ensure!(may_repeat, InvalidArgument, "tensor {name:?} overlaps what an earlier shard holds");
                entry.slices.extend(more.slices);
            }
        }
        Ok(())
    })
}
