//! The files of one checkpoint, as they were found.

use crate::formats::Format;
use crate::formats::file_names::{self, Shard};
use crate::formats::safetensors::names;
use crate::store::Location;
use crate::{Error, Result};

const LISTED_CANDIDATES: usize = 20;

#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    pub format: Format,
    /// What to call it: the file, or the prefix of several.
    pub location: Location,
    /// Empty for V2, whose index tells its files. The index of a safetensors set comes first.
    pub files: Vec<Location>,
    /// The V1 shard to try first.
    pub preferred: Option<usize>,
}

impl Target {
    pub fn single(format: Format, file: &Location) -> Self {
        Self { format, location: file.clone(), files: vec![file.clone()], preferred: None }
    }

    pub fn bundle(prefix: &Location) -> Self {
        Self { format: Format::V2, location: prefix.clone(), files: Vec::new(), preferred: None }
    }

    /// The V1 set that `shard` is of.
    pub fn sharded(shard: &Shard, preferred: Option<usize>) -> Self {
        let files = file_names::all_shards(&shard.base, shard.count);
        Self { format: Format::V1, location: shard.base.clone(), files, preferred }
    }

    /// The files, without the index of a safetensors set.
    pub fn shards(&self) -> &[Location] {
        match self.files.split_first() {
            Some((first, rest)) if names::base_of_index(first).is_some() => rest,
            _ => &self.files,
        }
    }

    /// What to pass in order to open this one and no other.
    pub fn unique_location(&self) -> Location {
        match self.files.first() {
            Some(first) => first.clone(),
            None if self.location.name().is_empty() => file_names::index(&self.location),
            None => self.location.clone(),
        }
    }
}

/// The one target that was found at `place`, if any. Several are an error that lists them.
pub fn only(place: &Location, mut found: Vec<Target>) -> Result<Option<Target>> {
    if found.len() > 1 {
        let error = err!(InvalidArgument, "there are {} candidates", found.len());
        return Err(offering(error, place, &found).in_file(place.path()));
    }
    Ok(found.pop())
}

/// Adds to an error what could be opened instead, in or beside `place`.
pub fn offering(error: Error, place: &Location, found: &[Target]) -> Error {
    if found.is_empty() {
        return error;
    }
    let mut names = Vec::new();
    for target in found.iter().take(LISTED_CANDIDATES) {
        let location = target.unique_location();
        let below =
            location.path().strip_prefix(place.path()).ok().filter(|path| !path.as_os_str().is_empty());
        names.push(format!("{:?}", below.map_or(location.name(), |path| path.as_os_str())));
    }
    if found.len() > LISTED_CANDIDATES {
        names.push("...".to_owned());
    }
    error.noting(format!("pass one of {}", names.join(", ")))
}
