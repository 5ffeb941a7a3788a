//! Finds the one checkpoint that is meant, in a folder or among the matches of a glob.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use super::locate::{Precedence, Search, is_stale};
use super::safetensors_set::drop_hidden;
use super::target::{Target, offering, only};
use super::walk::is_hidden;
use crate::formats::file_names::{self, Shard};
use crate::formats::state_file;
use crate::io::{GZIP_MAGIC, fetch};
use crate::store::Location;
use crate::{Cause, Error, Kind, Result};

/// How far below a folder its only model may lie, as in `export/best/1712345678/`.
const MAX_DEPTH: usize = 4;

pub fn in_folder(search: Search, folder: &Location) -> Result<Target> {
    let found = only(folder, at_or_below(search, folder, MAX_DEPTH)?)?;
    found.ok_or_else(|| {
        err!(Format, "the folder holds no checkpoint or other tensor file").in_file(folder.path())
    })
}

fn at_or_below(search: Search, folder: &Location, depth: usize) -> Result<Vec<Target>> {
    let mut entries = match search.listing.list(folder, "".as_ref()) {
        // A web server lists nothing, but a SavedModel and a state file have known names.
        Err(error) if error.is_io(ErrorKind::Unsupported) => {
            let found = directly_in(search, folder, &[])?;
            return if found.is_empty() { Err(error) } else { Ok(found) };
        }
        listed => listed?,
    };
    entries.retain(|entry| !is_hidden(entry));
    let mut found = directly_in(search, folder, &entries)?;
    if !found.is_empty() || depth == 0 {
        return Ok(found);
    }
    for entry in entries {
        if search.listing.is_folder(&entry)? && entry.name() != "lost+found" {
            found.extend(at_or_below(search, &entry, depth - 1)?);
        }
    }
    Ok(found)
}

fn directly_in(search: Search, folder: &Location, entries: &[Location]) -> Result<Vec<Target>> {
    if let Some(target) = search.saved_model(folder)? {
        return Ok(vec![target]);
    }
    let state = folder.join(state_file::NAME);
    if !search.listing.is_file(&state)? || search.is_table(&state)? {
        return among(search, entries);
    }
    match search.latest(&state, Precedence::Beside) {
        Ok(latest) => Ok(vec![latest.target]),
        // Any other checkpoint here might be an earlier step, so none is taken in its place.
        Err(error) if is_stale(&error) => match among(search, entries) {
            Ok(others) => Err(offering(error, folder, &others)),
            Err(_) => Err(error),
        },
        Err(error) => Err(error),
    }
}

/// The distinct checkpoints among these entries or, if there are none, the other tensor files.
pub fn among(search: Search, entries: &[Location]) -> Result<Vec<Target>> {
    let mut finds = Finds {
        search: search.without_state_files(),
        targets: Vec::new(),
        sets: BTreeSet::new(),
        covered: BTreeSet::new(),
        stand_ins: Vec::new(),
        failure: None,
    };
    let mut files = Vec::new();
    for entry in entries {
        if search.listing.is_file(entry)? {
            files.push(entry);
        } else if is_named_as_tensors(entry) && entry.is_broken_link() {
            finds.stand_ins.push((entry.clone(), entry.not_found()));
        }
    }
    hold_remote_ends(search, &files)?;
    // Looking into a gzip file means inflating all of it, so those come last and only if needed.
    let (zipped, plain): (Vec<_>, Vec<_>) = files.iter().partition(|file| is_gzip(search, file));
    let is_alone = files.len() == 1;
    for file in plain {
        finds.look_at(file, is_alone, true)?;
    }
    if !finds.has_checkpoint() {
        for file in zipped {
            finds.look_at(file, is_alone, false)?;
        }
    }
    finds.into_targets()
}

struct Finds<'a> {
    search: Search<'a>,
    targets: Vec<Target>,
    /// The base and count of each set of shards that has been found.
    sets: BTreeSet<(Location, u32)>,
    /// The files of the targets.
    covered: BTreeSet<Location>,
    /// Pointers, error pages, broken links, and empty or gzipped files that lie where tensors should.
    stand_ins: Vec<(Location, Error)>,
    /// What to report if nothing is found.
    failure: Option<Error>,
}

impl Finds<'_> {
    fn look_at(&mut self, file: &Location, is_alone: bool, damage_counts: bool) -> Result<()> {
        let set = Shard::parse(file).map(|shard| (shard.base, shard.count));
        if self.covered.contains(file) || set.as_ref().is_some_and(|set| self.sets.contains(set)) {
            return Ok(());
        }
        let is_named_as_checkpoint = file_names::prefix_of(file).is_some();
        match self.search.file(file) {
            Ok(target) if self.search.allows(target.format) => {
                if target.format.is_checkpoint() {
                    self.sets.extend(set);
                }
                self.covered.extend(target.files.iter().cloned());
                self.targets.push(Target { preferred: None, ..target });
            }
            Ok(_) => {}
            // A damaged checkpoint may be the one that is meant, so no other is taken in its place.
            Err(error) if error.kind == Kind::DataLoss && damage_counts => return Err(error),
            Err(error) if error.is_io(ErrorKind::PermissionDenied) && !is_named_as_checkpoint => {
                self.failure = Some(error);
            }
            Err(error) if !error.is_about_content() => return Err(error),
            Err(error)
                if is_stand_in(&error) && is_named_as_tensors(file)
                    || error.cause == Some(Cause::Gzipped) =>
            {
                self.stand_ins.push((file.clone(), error));
            }
            Err(error) if is_alone || is_named_as_checkpoint => self.failure = Some(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn has_checkpoint(&self) -> bool {
        self.targets.iter().any(|target| target.format.is_checkpoint())
    }

    fn into_targets(mut self) -> Result<Vec<Target>> {
        if self.has_checkpoint() {
            self.targets.retain(|target| target.format.is_checkpoint());
        } else if let Some((_, error)) = self.stand_ins.iter().find(|(file, _)| !self.covered.contains(file))
        {
            // It may be the model that is meant, so no other is taken in its place.
            return Err(error.clone());
        }
        self.targets.sort_by_key(Target::unique_location);
        self.targets.dedup();
        drop_hidden(&mut self.targets);
        match self.failure {
            Some(failure) if self.targets.is_empty() => Err(failure),
            _ => Ok(self.targets),
        }
    }
}

pub fn is_named_as_tensors(file: &Location) -> bool {
    let name = file.name().to_string_lossy();
    let has_tensor_suffix = [".safetensors", ".pbmm", ".ckpt"].iter().any(|suffix| name.ends_with(suffix));
    has_tensor_suffix || file_names::Shard::parse(file).is_some()
}

pub fn is_stand_in(error: &Error) -> bool {
    matches!(error.cause, Some(Cause::LfsPointer | Cause::ErrorPage | Cause::Empty))
}

/// A bundle's data is known by its name, and is never looked into.
fn is_bundle_data(file: &Location) -> bool {
    Shard::parse(file).is_some() && file_names::prefix_of(file).is_some()
}

fn is_gzip(search: Search, file: &Location) -> bool {
    let head = || search.listing.source(file)?.head(3);
    !is_bundle_data(file) && head().is_ok_and(|head| head == GZIP_MAGIC)
}

/// Turns a round trip for each object into one for all.
pub fn hold_remote_ends(search: Search, files: &[&Location]) -> Result<()> {
    let remote = files.iter().filter(|file| !file.is_local() && !is_bundle_data(file));
    let sources = remote.map(|file| search.listing.source(file)).collect::<Result<Vec<_>>>()?;
    fetch::hold_ends(sources.iter().map(|source| &**source))
}
