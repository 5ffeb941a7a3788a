//! The files of one checkpoint, as they were found.

use std::path::PathBuf;

use crate::formats::Format;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub format: Format,
    /// What to call it: the file, or the prefix of several.
    pub path: PathBuf,
    /// For V1, its shards. Other formats go by `path`.
    pub shards: Vec<PathBuf>,
    pub preferred: Option<usize>,
}
