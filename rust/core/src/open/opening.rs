//! Opens whatever a user has for a tensor file, also while a writer is replacing it.

use std::path::{Path, PathBuf};

use super::candidates;
use super::detect::{Content, detect};
use super::glob::glob;
use super::locate::Search;
use super::reader::{ReadOptions, Reader};
use super::safetensors_set;
use super::target::{Target, only};
use crate::catalog::Entry;
use crate::formats::Format;
use crate::formats::safetensors::names;
use crate::io::{Listing, Source};
use crate::store::{Location, StorageOptions};
use crate::{Cause, Result};

/// A writer has to replace the checkpoint during each of so many attempts for opening to fail.
const ATTEMPTS: usize = 100;

pub enum Given {
    /// A file, a prefix, a folder or a glob.
    One(PathBuf),
    /// Exactly these files.
    Listed(Vec<PathBuf>),
}

pub struct OpenOptions {
    pub format: Option<Format>,
    pub preferred_shard: Option<usize>,
    pub read: ReadOptions,
    pub storage: StorageOptions,
}

pub fn open(given: &Given, options: &OpenOptions) -> Result<Reader> {
    consistently(options.read, |listing| {
        let search = Search::new(listing, options.format);
        let mut target = match given {
            Given::One(path) => locate(search, path, &options.storage)?,
            Given::Listed(files) => listed(search, files, &options.storage)?,
        };
        if let Some(format) = options.format.filter(|&format| format != target.format) {
            return Err(
                err!(Format, "it is a {}, not a {format}", target.format).in_file(target.location.path())
            );
        }
        target.preferred = options.preferred_shard.or(target.preferred);
        Ok(target)
    })
}

/// Opens the file or prefix at `location`.
pub fn open_located(location: &Location, options: ReadOptions) -> Result<Reader> {
    consistently(options, |listing| {
        let search = Search::new(listing, None);
        match search.named(location)? {
            Some(target) => Ok(target),
            None => Err(search.nothing_at(location)?),
        }
    })
}

/// Opens the content of one file. `name` is what messages call it.
pub fn open_bytes(
    name: &Path,
    content: impl AsRef<[u8]> + Send + Sync + 'static,
    wanted: Option<Format>,
    options: ReadOptions,
) -> Result<Reader> {
    let size = content.as_ref().len() as u64;
    let source = Source::derived(name, size, move || {
        let mut copy = Vec::new();
        copy.try_reserve_exact(content.as_ref().len())?;
        copy.extend_from_slice(content.as_ref());
        Ok(copy)
    });
    let format = match detect(&source, wanted)? {
        Content::Tensors(Format::V2) | Content::State => {
            return Err(
                err!(Format, "this is one of a checkpoint's several files: pass its path").in_file(name)
            );
        }
        Content::Tensors(format) => format,
    };
    if let Some(wanted) = wanted.filter(|&wanted| wanted != format) {
        return Err(err!(Format, "it is a {format}, not a {wanted}").in_file(name));
    }
    Reader::with_files(format, &Location::temporary_folder()?.join(name), vec![source], None, options)
}

/// Files are of one save if all are still in place after all have been seen.
fn consistently(options: ReadOptions, find: impl Fn(&Listing) -> Result<Target>) -> Result<Reader> {
    let mut attempts_left = ATTEMPTS;
    loop {
        let listing = Listing::new(options.mmap);
        let opened = find(&listing).and_then(|target| Reader::open(&target, &listing, options));
        let was_replaced = match &opened {
            Ok(reader) => reader.files.len() > 1 && (reader.is_replaced() || listing.is_outdated()),
            Err(error) => {
                !error.is_interruption() && (error.cause == Some(Cause::Changed) || listing.is_outdated())
            }
        };
        attempts_left -= 1;
        match opened {
            _ if !was_replaced => return opened,
            _ if attempts_left > 0 => {}
            Err(error) => return Err(error),
            Ok(reader) => {
                let error = err!(DataLoss, "the checkpoint kept changing while it was being opened");
                return Err(error.because(Cause::Changed).in_file(reader.path()));
            }
        }
    }
}

fn locate(search: Search, given: &Path, options: &StorageOptions) -> Result<Target> {
    let location = Location::parse(given, options)?;
    if let Some(target) = search.named(&location)? {
        return Ok(target);
    }
    if search.listing.is_folder(&location)? {
        return candidates::in_folder(search, &location);
    }
    let found = candidates::among(search, &glob(given, options, search.listing)?)?;
    match only(&location, joined(search, found, &location))? {
        Some(target) => Ok(target),
        None => Err(search.nothing_at(&location)?),
    }
}

/// TensorFlow takes all the V1 files that a glob matches for shards. They are not if they overlap.
fn joined(search: Search, found: Vec<Target>, pattern: &Location) -> Vec<Target> {
    let is_lone = |target: &Target| target.format == Format::V1 && target.files == [target.location.clone()];
    if found.len() < 2 || !found.iter().all(is_lone) {
        return found;
    }
    let files = found.iter().map(|target| target.location.clone()).collect();
    let set = Target { format: Format::V1, location: pattern.clone(), files, preferred: None };
    let fits = |entry: &Entry| entry.problem.is_none() && entry.require_disjoint().is_ok();
    let overlaps = Reader::open(&set, search.listing, ReadOptions { verify: true, mmap: false })
        .is_ok_and(|reader| reader.catalog().is_ok_and(|catalog| !catalog.known().iter().all(fits)));
    if overlaps { found } else { vec![set] }
}

fn listed(search: Search, given: &[PathBuf], options: &StorageOptions) -> Result<Target> {
    let may_be_listed = search.allows(Format::V1) || search.allows(Format::Safetensors);
    ensure!(may_be_listed, InvalidArgument, "a list of files is a V1 checkpoint or a safetensors set");
    let files = given.iter().map(|file| Location::parse(file, options)).collect::<Result<Vec<_>>>()?;
    search.listing.learn(&files)?;
    for file in &files {
        search.listing.source(file)?;
    }
    let first = files.first().ok_or_else(|| err!(InvalidArgument, "the list of files is empty"))?;
    if is_safetensors(search, first)? {
        return safetensors_set::listed(search.listing, files);
    }
    Ok(Target { format: Format::V1, location: first.clone(), files, preferred: None })
}

/// Where the content is past telling, the name does.
fn is_safetensors(search: Search, file: &Location) -> Result<bool> {
    if let Some(format) = search.format {
        return Ok(format == Format::Safetensors);
    }
    match detect(&search.listing.source(file)?, None) {
        Ok(content) => Ok(content == Content::Tensors(Format::Safetensors)),
        Err(error) if error.is_interruption() => Err(error),
        Err(_) => Ok(names::has_suffix(file) || names::base_of_index(file).is_some()),
    }
}
