//! Joins the indexes of sharded writers into a bundle's one. No tensor bytes move.
//!
//! Each writer leaves its data file under its final name and, last, an index of its own entries as
//! `<prefix>.part-<shard>-of-<count>`. Until the joint index is there, nothing opens.

use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::path::Path;

use prost::Message;

use super::bundle::remove_parts;
use crate::catalog::Catalog;
use crate::formats::file_names::{self as shards, PART_SUFFIX, Shard, data_path, index_path};
use crate::formats::v2::index::{self, Entries};
use crate::formats::v2::read;
use crate::io::{Output, Source};
use crate::open::{ReadOptions, Reader, Target};
use crate::proto::BundleEntry;
use crate::store::paths::{self, with_suffix};
use crate::store::publish::Folder;
use crate::table::Table;
use crate::{Context, Kind, Result};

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
    let count = require_complete(&parts).in_file(prefix)?;

    let mut entries = Entries::new();
    for part in parts.iter().map(Shard::path) {
        add_part(&mut entries, &part).in_file(&part)?;
    }
    let index = index::write(Output::create(&target, true)?, &entries, count)?;
    let data =
        |count| (0..count).map(|shard| Source::shard(&data_path(prefix, shard, count), false)).collect();
    check_set(&read(&Source::file(index.path(), false)?, data)?, prefix)?;

    let folder = Folder::lock(prefix, true)?;
    folder.publish(index, &target)?;
    remove_parts(&folder, prefix).map(|()| true)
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
        let clash = entry.require_readable().and_then(|()| entry.require_disjoint()).map_err(|error| {
            if error.kind == Kind::DataLoss { error.with_kind(Kind::InvalidArgument) } else { error }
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
    let path = shards::prefix_of(&path).unwrap_or(path);
    if merge(&path)? {
        return Ok(());
    }
    let options = ReadOptions { verify: true, mmap: true };
    check_set(Reader::open(&Target::locate(&path, None)?, options)?.catalog()?, &path)
}
