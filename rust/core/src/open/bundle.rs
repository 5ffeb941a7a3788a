//! Opens the files of a V2 checkpoint, which a writer may be replacing.

use std::path::Path;
use std::sync::Arc;

use crate::catalog::Catalog;
use crate::formats::file_names::{data_path, index_path};
use crate::formats::v2::read;
use crate::io::Source;
use crate::{Context, Result};

/// So many data files are opened with the index, and so stay readable if the bundle is overwritten.
const OPENED_AT_ONCE: usize = 16;
const ATTEMPTS: usize = 20;

/// The index and then the data files, with the catalog.
///
/// A writer replaces the index before any data file that it names, so files are of one save if the
/// index is still there after they have been seen.
pub fn open(prefix: &Path, mmap: bool) -> Result<(Vec<Arc<Source>>, Catalog)> {
    for _ in 0..ATTEMPTS {
        let index = Source::file(&index_path(prefix), mmap)?;
        let mut files = vec![index.clone()];
        let catalog = read(&index, |count| {
            let shards = (0..count).map(|shard| Source::shard(&data_path(prefix, shard, count), mmap));
            let shards = shards.collect::<Result<Vec<_>>>()?;
            // A failure is reported when a tensor needs that shard.
            shards.iter().take(OPENED_AT_ONCE).for_each(|shard| drop(shard.handle()));
            files.extend(shards.iter().cloned());
            Ok(shards)
        });
        if index.is_current() {
            return Ok((files, catalog?));
        }
    }
    Err(err!(DataLoss, "the checkpoint kept changing while it was being opened")).in_file(prefix)
}
