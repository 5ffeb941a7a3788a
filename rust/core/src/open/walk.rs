//! Lists every file in and under a folder.

use std::collections::HashSet;
use std::io::ErrorKind;

use crate::Result;
use crate::formats::file_names;
use crate::io::Listing;
use crate::runtime::{interrupt, warning};
use crate::store::{Location, Status};

#[derive(Default)]
pub struct Walk {
    /// Sorted.
    pub files: Vec<Location>,
    /// What was not looked into, each with the reason.
    pub passed_over: Vec<(Location, String)>,
    /// Links that lead to nothing.
    pub broken: Vec<Location>,
    seen_folders: HashSet<(u64, u64)>,
}

impl Walk {
    pub fn under(folder: &Location, listing: &Listing) -> Result<Self> {
        let mut walk = Self::default();
        if let Some(Status::Folder(Some(identity))) = listing.status(folder)? {
            walk.seen_folders.insert(identity);
        }
        walk.add_entries(folder, listing)?;
        walk.files.sort();
        Ok(walk)
    }

    fn add_entries(&mut self, folder: &Location, listing: &Listing) -> Result<()> {
        for entry in listing.list(folder, "".as_ref())? {
            interrupt::check()?;
            if is_hidden(&entry) {
                self.pass_over(entry, "hidden");
                continue;
            }
            match listing.status(&entry)? {
                Some(Status::File(_)) => self.files.push(entry),
                Some(Status::Folder(identity)) => self.add_folder(entry, identity, listing)?,
                Some(Status::Special) => self.pass_over(entry, "not a regular file"),
                None => self.broken.push(entry),
            }
        }
        Ok(())
    }

    fn add_folder(
        &mut self,
        folder: Location,
        identity: Option<(u64, u64)>,
        listing: &Listing,
    ) -> Result<()> {
        if identity.is_some_and(|identity| !self.seen_folders.insert(identity)) {
            self.pass_over(folder, "a second path to one folder");
            return Ok(());
        }
        if folder.name() == "_temporary" {
            self.pass_over(folder, "the unfinished output of a Hadoop or Spark job");
            return Ok(());
        }
        match self.add_entries(&folder, listing) {
            // Any other folder might hold part of the data.
            Err(error) if error.is_io(ErrorKind::PermissionDenied) && folder.name() == "lost+found" => {
                warning::warn(format!("{folder}: skipped, since this folder cannot be read"));
                self.pass_over(folder, "cannot be read");
                Ok(())
            }
            added => added,
        }
    }

    fn pass_over(&mut self, entry: Location, reason: &str) {
        self.passed_over.push((entry, reason.to_owned()));
    }
}

/// A bundle whose prefix ends in a slash has files that only look hidden.
pub fn is_hidden(entry: &Location) -> bool {
    let is_of_bundle = || file_names::prefix_of(entry).is_some_and(|prefix| prefix.name().is_empty());
    entry.name().as_encoded_bytes().starts_with(b".") && !is_of_bundle()
}
