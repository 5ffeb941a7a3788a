//! Paths, globs and folder listings.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Pins a path to the present working directory.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "the path is empty");
    std::path::absolute(path).map_err(|error| Error::io(path, error))
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut joined = path.as_os_str().to_owned();
    joined.push(suffix);
    joined.into()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn not_found(path: &Path) -> Error {
    Error::io(path, ErrorKind::NotFound)
}

/// Refuses folders, and pipes and devices, which can be neither read at an offset nor replaced.
pub fn require_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_dir() {
        return Err(Error::io(path, ErrorKind::IsADirectory));
    }
    ensure!(metadata.is_file(), InvalidArgument, "{}: not a regular file", path.display());
    Ok(())
}

/// The absolute paths that match, sorted. As in a shell, wildcards pass over hidden files.
pub fn glob(pattern: &Path) -> Result<Vec<PathBuf>> {
    // A path that is no valid pattern matches nothing.
    let Some(Ok(matches)) = pattern.to_str().map(glob::glob) else { return Ok(Vec::new()) };
    // The crate's own option for this panics in a folder with any name that is not UTF-8.
    let dotted = |path: &Path| -> Vec<String> {
        let names = path.iter().map(|name| name.to_string_lossy().into_owned());
        names.filter(|name| name.starts_with('.')).collect()
    };
    let asked: Vec<_> = dotted(pattern).iter().filter_map(|part| glob::Pattern::new(part).ok()).collect();
    let is_visible =
        |path: &PathBuf| dotted(path).iter().all(|name| asked.iter().any(|part| part.matches(name)));
    let matches = matches.filter(|found| found.as_ref().map_or(true, is_visible));
    let resolve = |found: glob::GlobResult| match found {
        Ok(path) => absolute(&path),
        Err(error) => {
            let path = error.path().to_owned();
            Err(Error::io(&path, error))
        }
    };
    let mut paths = matches.map(resolve).collect::<Result<Vec<_>>>()?;
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// The paths in `folder` whose names start with `prefix`, sorted. An absent folder has none.
pub fn list(folder: &Path, prefix: &std::ffi::OsStr) -> Result<Vec<PathBuf>> {
    let read = || -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in folder.read_dir()? {
            let name = entry?.file_name();
            if name.as_encoded_bytes().starts_with(prefix.as_encoded_bytes()) {
                paths.push(folder.join(name));
            }
        }
        paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(paths)
    };
    match read() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        other => other.map_err(|error| Error::io(folder, error)),
    }
}
