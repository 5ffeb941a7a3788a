//! Expands a pattern in any store, a part of the path at a time.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use glob::Pattern;

use crate::Result;
use crate::io::Listing;
use crate::runtime::{interrupt, warning};
use crate::store::{Location, Status, StorageOptions};

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// What matches, sorted. As in a shell, wildcards pass over hidden files and folders that cannot be read.
///
/// The pattern is as it was given, since the working directory's name may hold wildcards.
pub fn glob(pattern: &Path, options: &StorageOptions, listing: &Listing) -> Result<Vec<Location>> {
    let Some(text) = pattern.to_str() else { return Ok(Vec::new()) };
    let Some(first_wildcard) = text.find(WILDCARDS).filter(|_| Location::may_be_glob(pattern)) else {
        return Ok(Vec::new());
    };
    let start = text[..first_wildcard].rfind(std::path::is_separator).map_or(0, |slash| slash + 1);
    let (folder, rest) = text.split_at(start);
    let folder = PathBuf::from(if folder.is_empty() { "." } else { folder });

    let parts: Vec<_> = rest.split(std::path::is_separator).filter(|part| !part.is_empty()).collect();
    let mut matches = vec![Location::parse(&folder, options)?];
    for part in parts {
        let mut deeper = Vec::new();
        for folder in &matches {
            interrupt::check()?;
            expand(folder, part, listing, &mut deeper)?;
        }
        matches = deeper;
    }
    matches.sort();
    matches.dedup();
    Ok(matches)
}

fn expand(folder: &Location, part: &str, listing: &Listing, matches: &mut Vec<Location>) -> Result<()> {
    if part == "**" {
        return add_folders(folder, listing, &mut HashSet::new(), matches);
    }
    let Some(first_wildcard) = part.find(WILDCARDS) else {
        let named = folder.join(part);
        if passing_over_refusal(folder, listing.status(&named))?.is_some() || named.is_broken_link() {
            matches.push(named);
        }
        return Ok(());
    };
    // TensorFlow negates a class with `^`. A part that is no valid pattern matches nothing.
    let Ok(pattern) = Pattern::new(&part.replace("[^", "[!")) else { return Ok(()) };
    for entry in passing_over_refusal(folder, listing.list(folder, part[..first_wildcard].as_ref()))? {
        let name = entry.name().to_string_lossy();
        let is_visible = !name.starts_with('.') || part.starts_with('.');
        if is_visible && pattern.matches(&name) {
            matches.push(entry);
        }
    }
    Ok(())
}

/// Adds `folder` and every visible folder under it.
fn add_folders(
    folder: &Location,
    listing: &Listing,
    seen: &mut HashSet<(u64, u64)>,
    matches: &mut Vec<Location>,
) -> Result<()> {
    let Some(Status::Folder(identity)) = listing.probe(folder)? else { return Ok(()) };
    if identity.is_some_and(|identity| !seen.insert(identity)) {
        return Ok(());
    }
    matches.push(folder.clone());
    for entry in passing_over_refusal(folder, listing.list(folder, "".as_ref()))? {
        if !entry.name().as_encoded_bytes().starts_with(b".") {
            add_folders(&entry, listing, seen, matches)?;
        }
    }
    Ok(())
}

/// A store that refuses one listing refuses them all, so only a local folder is passed over.
fn passing_over_refusal<T: Default>(folder: &Location, answer: Result<T>) -> Result<T> {
    match answer {
        Err(error) if error.is_io(ErrorKind::PermissionDenied) && folder.is_local() => {
            warning::warn(format!("{folder}: skipped, since this folder cannot be read"));
            Ok(T::default())
        }
        answer => answer,
    }
}
