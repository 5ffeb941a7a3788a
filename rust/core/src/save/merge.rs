//! Completes a save by several writers. For V2 that joins their indexes, and no tensor bytes move.
//!
//! Each V2 writer leaves its data file under its final name and, last, an index of its own entries as
//! `<prefix>.part-<shard>-of-<count>`. Until the joint index is there, nothing opens.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use prost::Message;

use super::bundle::remove_parts;
use crate::catalog::Catalog;
use crate::engine;
use crate::formats::file_names::{self, Shard};
use crate::formats::v2::index::{self, Entries};
use crate::formats::v2::read_entries;
use crate::io::{Folder, Listing, Output, Source, fetch};
use crate::open::{ReadOptions, open_located};
use crate::proto::BundleEntry;
use crate::store::{Condition, Location};
use crate::table::Table;
use crate::{Cause, Context, Error, Kind, Result};

/// Calling it again only checks the result.
pub fn merge_shards(given: &Location) -> Result<()> {
    let prefix = file_names::prefix_of(given).unwrap_or_else(|| given.clone());
    let listing = Listing::new(false);
    listing.learn(std::slice::from_ref(&prefix))?;
    let parts = Shard::list(&listing, &file_names::part_base(&prefix))?;
    if !parts.is_empty() {
        if !listing.exists(&file_names::index(&prefix))? {
            return merge_parts(&prefix, &parts, &listing);
        }
        // No writer starts beside an index, so these were left by a merge that was killed at its end.
        let _folder = Folder::lock(&prefix, true)?;
        remove_parts(&prefix)?;
    }
    let reader = open_located(&prefix, ReadOptions { verify: true, mmap: true })?;
    check_set(reader.catalog()?, prefix.path())
}

fn merge_parts(prefix: &Location, parts: &[Shard], listing: &Listing) -> Result<()> {
    let count = require_complete(parts).in_file(prefix.path())?;
    let sources = listing.shards(&parts.iter().map(Shard::location).collect::<Vec<_>>())?;
    fetch::hold_ends(sources.iter().filter(|part| part.is_remote()).map(|part| &**part))?;
    let mut entries = Entries::new();
    for part in sources {
        add_part(&mut entries, &part).in_file(part.path())?;
        part.release();
    }
    let data = listing.shards(&file_names::all_shards(&file_names::data_base(prefix), count))?;
    check_set(&read_entries(&entries, data).in_file(prefix.path())?, prefix.path())?;

    let index = index::write(Output::create(&file_names::index(prefix), true)?, &entries, count)?;
    let folder = Folder::lock(prefix, true)?;
    match folder.publish(index, Condition::Absent) {
        // Another process has merged the same parts.
        Err(error) if error.is_io(ErrorKind::AlreadyExists) => {}
        published => published?,
    }
    remove_parts(prefix)
}

fn add_part(entries: &mut Entries, part: &Arc<Source>) -> Result<()> {
    Table::open(part.clone())?.for_each(|key, value| {
        if key.is_empty() {
            return Ok(());
        }
        let more = BundleEntry::decode(value)?;
        let Some(entry) = entries.get_mut(key) else {
            entries.insert(key.to_vec(), more);
            return Ok(());
        };
        let name = String::from_utf8_lossy(key);
        let agrees = entry.dtype == more.dtype && entry.shape == more.shape;
        ensure!(agrees, InvalidArgument, "tensor {name:?} has another dtype or shape in an earlier shard");
        let is_empty = more.shape.iter().flat_map(|shape| &shape.dims).any(|dim| dim.size == 0);
        // A slice that is there twice is found, and named, through its tensor.
        let may_repeat = index::is_slice_key(key) || entry.size + more.size == 0 || is_empty;
        ensure!(may_repeat, InvalidArgument, "tensor {name:?} overlaps what an earlier shard holds");
        entry.slices.extend(more.slices);
        Ok(())
    })
}

/// The count of a set that has all its shards and no others.
fn require_complete(shards: &[Shard]) -> Result<u32> {
    let count = shards[0].count;
    if let Some(other) = shards.iter().find(|shard| shard.count != count) {
        let error =
            err!(InvalidArgument, "there are shards of two saves, one of {count} and one of {}", other.count);
        return Err(error.because(Cause::TwoSaves));
    }
    let absent = count as usize - shards.len();
    if absent > 0 {
        let is_missing = |number: &u32| shards.binary_search_by_key(number, |shard| shard.number).is_err();
        let first: Vec<_> = (0..count).filter(is_missing).take(8).collect();
        let error =
            err!(DataLoss, "{absent} of {count} shards are missing or unfinished, among them {first:?}");
        return Err(error.because(Cause::MissingFile));
    }
    Ok(count)
}

/// Checks that the shards of a save make up every tensor exactly, and that their bytes are there.
fn check_set(catalog: &Catalog, path: &Path) -> Result<()> {
    // Slices that clash are the writers' mistake rather than damage.
    let as_mistake = |error: Error| {
        if error.kind == Kind::DataLoss { error.with_kind(Kind::InvalidArgument) } else { error }
    };
    let entries = catalog.all()?;
    engine::locate_pieces(
        entries.iter().flat_map(|entry| entry.pieces.iter().map(move |piece| (entry, piece))),
    )?;
    for entry in entries {
        let fits = entry.require_readable().and_then(|()| entry.require_disjoint()).map_err(as_mistake);
        fits.and_then(|()| entry.require_cover()).in_tensor(&entry.name).in_file(path)?;
        for piece in &entry.pieces {
            let stored = piece.stored(entry)?;
            stored.context(&entry.name, stored.source.require(&stored.range))?;
        }
    }
    Ok(())
}
