//! Accounts for every file of a folder or a glob, for `verify`.

use std::collections::BTreeSet;
use std::path::Path;

use super::candidates::{hold_remote_ends, in_folder, is_named_as_tensors, is_stand_in};
use super::locate::{Precedence, Search};
use super::reader::{ReadOptions, Reader};
use super::record_files::{Sorted, matching, sort_out};
use super::record_names::{incomplete_sets, is_side_file, is_temporary};
use super::target::Target;
use super::walk::Walk;
use crate::formats::state_file;
use crate::io::{Compression, GZIP_MAGIC, Listing, Stream, foreign};
use crate::store::{Location, StorageOptions};
use crate::{Cause, Error, Kind, Result};

const OPTIONS: ReadOptions = ReadOptions { verify: true, mmap: false };
const HOLDS_NEITHER: &str = "it holds neither tensors nor records";

#[derive(Default)]
pub struct Inventory {
    /// The one that `open` would choose comes first.
    pub tensors: Vec<Reader>,
    pub records: Vec<Location>,
    /// What is wrong with the files as a set, or keeps one from being opened.
    pub problems: Vec<Error>,
    /// Each with the reason.
    pub passed_over: Vec<(Location, String)>,
}

impl Inventory {
    /// `given` is a folder, a glob, `name@N` or a file.
    pub fn of(given: &Path, options: &StorageOptions) -> Result<Self> {
        let listing = Listing::new(OPTIONS.mmap);
        let search = Search::new(&listing, None);
        let location = Location::parse(given, options)?;
        let mut inventory = Self::default();
        if !listing.is_folder(&location)? {
            let files =
                if listing.exists(&location)? { vec![location] } else { matching(given, options, &listing)? };
            inventory.add_files(&files, search)?;
            return Ok(inventory);
        }

        let walk = Walk::under(&location, &listing)?;
        inventory.passed_over = walk.passed_over;
        for link in walk.broken {
            let error = err!(DataLoss, "this link leads to a file that is missing");
            inventory.problems.push(error.because(Cause::MissingFile).in_file(link.path()));
        }
        // This comes first, because a reader lets go of the index that it has parsed.
        let chosen = match in_folder(search, &location) {
            Err(error) if error.is_interruption() => return Err(error),
            chosen => chosen,
        };
        inventory.add_files(&walk.files, search)?;
        let lasting: Vec<_> = inventory.records.iter().filter(|file| !is_temporary(file)).cloned().collect();
        inventory.problems.extend(incomplete_sets(&lasting));
        if let Ok(chosen) = chosen {
            inventory.tensors.sort_by_key(|reader| reader.location != chosen.location);
        }
        Ok(inventory)
    }

    fn add_files(&mut self, files: &[Location], search: Search) -> Result<()> {
        let Sorted { records, others } = sort_out(files, search.listing)?;
        self.records = records;
        hold_remote_ends(search, &others.iter().collect::<Vec<_>>())?;
        let mut targets = BTreeSet::new();
        let mut checked = BTreeSet::new();
        let mut unchecked = Vec::new();
        for file in others.iter().cloned() {
            if checked.contains(&file) {
                continue;
            }
            let is_state = is_state_file(&file, &others, search)?;
            let found = if is_state {
                search.latest(&file, Precedence::Beside).map(|latest| latest.target)
            } else {
                search.without_state_files().file(&file)
            };
            match found {
                Ok(target) => {
                    if targets.insert(target.unique_location()) {
                        checked.extend(self.add_target(target, search.listing)?);
                    }
                    if !is_state {
                        unchecked.push(file);
                    }
                }
                Err(error) if error.kind == Kind::DataLoss && only_starts_as_gzip(&file, search.listing)? => {
                    self.passed_over.push((file, HOLDS_NEITHER.to_owned()));
                }
                Err(error) => self.add_refusal(file, error, is_state)?,
            }
        }
        for file in unchecked.into_iter().filter(|file| !checked.contains(file)) {
            self.passed_over
                .push((file, "it goes with a checkpoint, but holds none of its values".to_owned()));
        }
        self.passed_over.retain(|(file, _)| !checked.contains(file));
        self.problems.retain(|problem| !checked.iter().any(|file| is_stand_in_for(problem, file)));
        Ok(())
    }

    /// Gives the files that checking the target will cover.
    fn add_target(&mut self, target: Target, listing: &Listing) -> Result<Vec<Location>> {
        match Reader::open(&Target { preferred: None, ..target.clone() }, listing, OPTIONS) {
            Ok(reader) => {
                let files = reader.files.iter().filter_map(|file| file.location().cloned()).collect();
                self.tensors.push(reader);
                Ok(files)
            }
            Err(error) if error.is_about_content() => {
                self.add_problem(error);
                Ok(Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    fn add_refusal(&mut self, file: Location, error: Error, is_state: bool) -> Result<()> {
        if !error.is_about_content() {
            return Err(error);
        }
        if error.kind == Kind::DataLoss || is_state || is_stand_in(&error) && is_named_as_data(&file, &error)
        {
            self.add_problem(error);
        } else if is_side_file(&file) {
            self.passed_over.push((file, HOLDS_NEITHER.to_owned()));
        } else {
            self.passed_over.push((file, error.message.clone()));
        }
        Ok(())
    }

    fn add_problem(&mut self, error: Error) {
        if !self.problems.iter().any(|known| known.path == error.path && known.cause == error.cause) {
            self.problems.push(error);
        }
    }
}

/// Other libraries also call a file `checkpoint`. A ruined state file is known by the checkpoints beside it.
fn is_state_file(file: &Location, others: &[Location], search: Search) -> Result<bool> {
    if file.name() != state_file::NAME || search.is_table(file)? {
        return Ok(false);
    }
    if state_file::starts_like_state(&search.listing.source(file)?.head(foreign::HEAD_BYTES)?) {
        return Ok(true);
    }
    for neighbour in others.iter().filter(|other| other.folder() == file.folder()) {
        match search.without_state_files().file(neighbour) {
            Ok(target) if target.format.is_checkpoint() => return Ok(true),
            Err(error) if !error.is_about_content() => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}

/// Any numbers may start as gzip does. Such a file inflates to nothing, and its name promises nothing.
fn only_starts_as_gzip(file: &Location, listing: &Listing) -> Result<bool> {
    let source = listing.source(file)?;
    let is_named_so = file.without_extension("gz").is_some() || is_named_as_tensors(file);
    if is_named_so || source.head(3)? != GZIP_MAGIC {
        return Ok(false);
    }
    match Stream::new(&source, Some(Compression::Gzip))?.peek(1) {
        Ok(_) => Ok(false),
        Err(error) if error.is_about_content() => Ok(true),
        Err(error) => Err(error),
    }
}

/// Whether a pointer, an error page or an empty file lies where tensors should.
fn is_named_as_data(file: &Location, error: &Error) -> bool {
    let is_pointer = error.cause == Some(Cause::LfsPointer) && !is_side_file(file);
    is_named_as_tensors(file) || is_pointer
}

/// The check of a set reports such a shard itself.
fn is_stand_in_for(problem: &Error, file: &Location) -> bool {
    problem.kind == Kind::Format && problem.path.as_deref() == Some(file.path())
}
