//! Finds the files of a safetensors set: from its index, its base, one of its shards or a list of them.

use super::record_names::missing_shard;
use super::target::Target;
use crate::formats::Format;
use crate::formats::safetensors::index::Index;
use crate::formats::safetensors::names::{self, Numbered};
use crate::io::Listing;
use crate::store::Location;
use crate::{Cause, Result};

/// The set of an index. Its files are the index and then the shards.
pub fn indexed(listing: &Listing, index_file: &Location, base: Location) -> Result<Target> {
    let index = Index::read(&*listing.source(index_file)?)?;
    let mut files = vec![index_file.clone()];
    files.extend(index.files().into_iter().map(|name| index_file.with_name(name)));
    // Our sets may end in an empty shard, which no tensor leads to.
    if index.save_id.is_some()
        && let Some(last) = files.last().and_then(Numbered::parse)
        && last.number + 1 == last.count
        && listing.is_file(&last.sibling(last.count))?
    {
        files.push(last.sibling(last.count));
    }
    Ok(set(base, files))
}

/// The set that stands in for the absent file `base`, if any.
pub fn at_base(listing: &Listing, base: &Location) -> Result<Option<Target>> {
    if !names::has_suffix(base) {
        return Ok(None);
    }
    let index = names::index(base);
    if listing.is_file(&index)? {
        return indexed(listing, &index, base.clone()).map(Some);
    }
    let present = Numbered::list(listing, base)?;
    let mut counts = present.clone();
    counts.sort_by_key(|shard| shard.count);
    counts.dedup_by_key(|shard| shard.count);
    if let [one, other, ..] = &counts[..] {
        let error = err!(DataLoss, "there are shards of {} and of {}, and no index", one.count, other.count);
        return Err(error.noting("are they of two saves?").because(Cause::TwoSaves).in_file(base.path()));
    }
    Ok(counts.first().map(|shard| set(base.clone(), numbered_shards(shard, &present))))
}

/// The set that a file of a folder or a glob belongs to, if any.
pub fn containing(listing: &Listing, file: &Location) -> Result<Option<Target>> {
    if let Some(target) = with_index_naming(listing, file)? {
        return Ok(Some(target));
    }
    let Some(shard) = Numbered::parse(file) else { return Ok(None) };
    let present = Numbered::list(listing, &shard.base)?;
    let files = numbered_shards(&shard, &present);
    if present.iter().filter(|other| other.count == shard.count).count() >= files.len() {
        return Ok(Some(set(shard.base, files)));
    }
    // A killed save leaves part of a set beside the whole one that it was to replace, or has replaced.
    if listing.is_file(&shard.base)? {
        return Ok(Some(Target::single(Format::Safetensors, &shard.base)));
    }
    at_base(listing, &shard.base)
}

/// Such a file opens by itself, so a folder of them could pass for a smaller model.
pub fn refuse_gzipped_shard(listing: &Listing, file: &Location) -> Result<()> {
    let Some(plain) = file.without_extension("gz") else { return Ok(()) };
    if Numbered::parse(&plain).is_none_or(|shard| shard.count == 1) {
        return Ok(());
    }
    if listing.is_file(&plain)? {
        return Err(err!(Format, "it is a gzipped copy of a shard").in_file(file.path()));
    }
    let error = err!(Format, "the shards of a set cannot be read gzipped: run gunzip on them");
    Err(error.because(Cause::Gzipped).in_file(file.path()))
}

/// Exactly these files, which must be all of any set that one of them belongs to.
pub fn listed(listing: &Listing, mut files: Vec<Location>) -> Result<Target> {
    let mut accounted_for: Vec<Location> = Vec::new();
    for file in &files {
        if accounted_for.contains(file) {
            continue;
        }
        let whole = match (names::base_of_index(file), with_index_naming(listing, file)?) {
            (Some(base), _) => return only_index(listing, file, base, &files),
            (None, Some(target)) => target,
            (None, None) => {
                let Some(shard) = Numbered::parse(file) else { continue };
                let given: Vec<_> = files.iter().filter_map(Numbered::parse).collect();
                set(shard.base.clone(), numbered_shards(&shard, &given))
            }
        };
        let shards = whole.shards();
        let absent: Vec<_> = shards.iter().filter(|shard| !files.contains(shard)).collect();
        if let Some(first) = absent.first() {
            let error = missing_shard(first, absent.len() as u64, shards.len() as u64);
            return Err(error.noting("a list must have all the shards of a set"));
        }
        if files.iter().all(|file| shards.contains(file)) {
            return Ok(whole);
        }
        accounted_for.extend_from_slice(shards);
    }
    files.sort();
    files.dedup();
    Ok(set(files[0].clone(), files))
}

fn only_index(listing: &Listing, index: &Location, base: Location, given: &[Location]) -> Result<Target> {
    let target = indexed(listing, index, base)?;
    match given.iter().find(|file| !target.files.contains(file)) {
        Some(other) => Err(err!(InvalidArgument, "{index} does not name this file").in_file(other.path())),
        None => Ok(target),
    }
}

/// The names of all the shards of the set that `shard` is of, given those that are `present`.
pub fn numbered_shards(shard: &Numbered, present: &[Numbered]) -> Vec<Location> {
    let has = |number| present.iter().any(|other| other.file == shard.sibling(number));
    // Some writers count from zero, and some of those give the last number in place of the count.
    let first = if has(0) { 0 } else { 1 };
    let last = if first == 0 && !has(shard.count) { shard.count.saturating_sub(1) } else { shard.count };
    (first..=last).map(|number| shard.sibling(number)).collect()
}

/// Of the targets that have one base, keeps what readers take: the single file, else the indexed set.
pub fn drop_hidden(targets: &mut Vec<Target>) {
    let rank = |target: &Target| match &target.files[..] {
        _ if target.format != Format::Safetensors => 0,
        [file] if *file == target.location => 0,
        files if files.len() > target.shards().len() => 1,
        _ => 2,
    };
    let ranks: Vec<_> = targets.iter().map(|target| (target.location.clone(), rank(target))).collect();
    targets.retain(|target| {
        let own = rank(target);
        own == 0 || !ranks.iter().any(|(base, other)| *base == target.location && *other < own)
    });
}

/// Shards may have any names, so each index in the folder is asked.
fn with_index_naming(listing: &Listing, file: &Location) -> Result<Option<Target>> {
    if !names::has_suffix(file) {
        return Ok(None);
    }
    for entry in listing.extending(&file.with_name(""))? {
        let Some(base) = names::base_of_index(&entry) else { continue };
        if !listing.is_file(&entry)? {
            continue;
        }
        match indexed(listing, &entry, base) {
            Ok(target) if target.files.contains(file) => return Ok(Some(target)),
            Err(error) if !error.is_about_content() => return Err(error),
            // A damaged index is reported when it is looked at itself.
            _ => {}
        }
    }
    Ok(None)
}

fn set(base: Location, files: Vec<Location>) -> Target {
    Target { format: Format::Safetensors, location: base, files, preferred: None }
}
