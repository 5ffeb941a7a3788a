//! A folder of indexes, which hold for a copy of their file at any path or URL.
//!
//! An index is named after its file's size and both its ends. Two files that differ can share all
//! three. The one that then finds another's records in its index gets one of its own, named after its
//! path, as every index of version 1 is. No name has the file's own in it, so no glob for records
//! matches an index.

use super::frame::HEADER;
use super::index::{FileIndex, path_hash};
use crate::Result;
use crate::io::fetch::{self, Request};
use crate::io::{Listing, Output, Source};
use crate::store::{Condition, Location};

/// So much of each end of a file names its index.
const END_BYTES: u64 = 1024;

#[derive(Clone, Copy)]
pub enum NamedAfter {
    Content,
    Path,
}

pub struct IndexDir<'a> {
    folder: &'a Location,
    listing: Listing,
}

impl<'a> IndexDir<'a> {
    pub fn new(folder: &'a Location) -> Self {
        Self { folder, listing: Listing::new(false) }
    }

    /// Lists a remote folder, which then answers for all the files that are looked up.
    pub fn list(&self) -> Result<()> {
        self.listing.learn(&[self.folder.join("")])
    }

    /// A damaged or outdated index counts as none.
    pub fn load(&self, file: &Source) -> Result<Option<FileIndex>> {
        for named_after in [NamedAfter::Path, NamedAfter::Content] {
            let location = self.location(file, named_after)?;
            if !self.listing.is_file(&location)? {
                continue;
            }
            let stored = self.listing.source(&location)?;
            let bytes = match stored.head(u64::MAX) {
                Ok(bytes) => bytes,
                // Another rank has just replaced it, or it is another user's.
                Err(error)
                    if error.is_about_content() || error.is_io(std::io::ErrorKind::PermissionDenied) =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            };
            stored.release();
            if let Some(index) = FileIndex::decode(&bytes, file) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Ranks that store at once all commit the same content. A lost index is only scanned again, so
    /// none is synced.
    pub fn store(&self, index: &FileIndex, file: &Source, named_after: NamedAfter) -> Result<()> {
        let Some(bytes) = index.encode(file, true) else { return Ok(()) };
        let mut output = Output::create(&self.location(file, named_after)?, false)?;
        output.write(&bytes)?;
        output.finish()?.publish(Condition::Always)
    }

    fn location(&self, file: &Source, named_after: NamedAfter) -> Result<Location> {
        let hash = match named_after {
            NamedAfter::Content => content_hash(file)?,
            NamedAfter::Path => path_hash(file),
        };
        Ok(self.folder.join(format!("{hash:016x}.tpindex")))
    }
}

/// The first header is left out, so that damage to it does not cost the file its index.
fn content_hash(file: &Source) -> Result<u64> {
    let size = file.size()?;
    let start = HEADER.min(size);
    let ends = [start..size.min(start + END_BYTES), size.saturating_sub(END_BYTES).max(start)..size];
    let fetched = fetch::all(&ends.map(|range| Request { source: file, range }))?;
    Ok(crc_fast::crc64_nvme(&[&size.to_le_bytes(), fetched.get(0), fetched.get(1)].concat()))
}
