//! A named run of bytes that is opened on demand and always gives the same content, or an error.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::cache::Slot;
use super::{Bytes, Handle, ReadAt, foreign, handle};
use crate::store::{paths, sys};
use crate::{Cause, Context, Error, Result};

/// What tells one version of a file from another, also on another machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub size: u64,
    pub modified_nanos: i64,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        let since_epoch = metadata.modified().unwrap_or(UNIX_EPOCH).duration_since(UNIX_EPOCH);
        let modified_nanos = match since_epoch {
            Ok(after) => after.as_nanos() as i64,
            Err(before) => (before.duration().as_nanos() as i64).wrapping_neg(),
        };
        Self { size: metadata.len(), modified_nanos }
    }
}

pub struct Source {
    path: PathBuf,
    origin: Origin,
    slot: Slot,
}

enum Origin {
    /// The inode tells apart two files written within one tick of the clock.
    File { stamp: Stamp, inode: u64, mmap: bool },
    /// A shard that was not there when its set was opened.
    Missing,
    /// Bytes made from another source, and made again if the cache has dropped them.
    Derived(Box<dyn Fn() -> Result<Vec<u8>> + Send + Sync>),
}

impl Source {
    fn new(path: &Path, origin: Origin) -> Arc<Self> {
        Arc::new(Self { path: path.to_owned(), origin, slot: Slot::default() })
    }

    /// Notes which version of the file is there. Nothing is opened yet.
    pub fn file(path: &Path, mmap: bool) -> Result<Arc<Self>> {
        let metadata = path.metadata().map_err(|error| Error::io(path, error))?;
        paths::require_regular(path, &metadata)?;
        Ok(Self::new(path, Origin::File { stamp: Stamp::of(&metadata), inode: inode(&metadata), mmap }))
    }

    /// Like `file`, but an absent one only fails when it is needed.
    pub fn shard(path: &Path, mmap: bool) -> Result<Arc<Self>> {
        match Self::file(path, mmap) {
            Err(error) if error.is_io(ErrorKind::NotFound) => Ok(Self::new(path, Origin::Missing)),
            other => other,
        }
    }

    /// The file that had `stamp` (or was missing) when a reader was pickled.
    pub fn again(path: &Path, stamp: Option<Stamp>, mmap: bool) -> Result<Arc<Self>> {
        if stamp.is_none() {
            return Ok(Self::new(path, Origin::Missing));
        }
        let source = Self::shard(path, mmap)?;
        if source.stamp() == stamp { Ok(source) } else { Err(changed()).in_file(path) }
    }

    pub fn derived(path: &Path, make: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static) -> Arc<Self> {
        Self::new(path, Origin::Derived(Box::new(make)))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Arc<Self> {
        Self::derived(Path::new("<memory>"), move || Ok(bytes.clone()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn stamp(&self) -> Option<Stamp> {
        if let Origin::File { stamp, .. } = self.origin { Some(stamp) } else { None }
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.origin, Origin::File { mmap: true, .. })
    }

    /// Whether the path still leads to the file that it led to at first.
    pub fn is_current(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| self.is_same(&metadata))
    }

    #[inline]
    pub fn size(&self) -> Result<u64> {
        self.stamp().map_or_else(|| Ok(self.handle()?.size()), |stamp| Ok(stamp.size))
    }

    /// Checks that `range` is there, without opening a file unless to explain why not.
    #[inline]
    pub fn require(&self, range: &Range<u64>) -> Result<()> {
        let size = self.size()?;
        handle::check_range(range, size).map(drop).map_err(|error| match self.foreign_kind() {
            Some(kind) => kind.explain(error),
            None => error.noting("an unfinished download or copy?"),
        })
    }

    #[inline]
    pub fn handle(&self) -> Result<Arc<Handle>> {
        self.slot.get_or_open(|| match &self.origin {
            Origin::File { stamp, mmap, .. } => self.open(stamp.size, *mmap),
            Origin::Derived(make) => make().map(Handle::Memory),
            Origin::Missing if paths::with_suffix(&self.path, ".gz").exists() => {
                Err(err!(DataLoss, "this shard is there only as a .gz file: run gunzip on it")
                    .because(Cause::Gzipped))
            }
            Origin::Missing => {
                Err(err!(DataLoss, "this shard is missing (not copied, or renamed?)")
                    .because(Cause::MissingFile))
            }
        })
    }

    /// The handle, if getting it costs nothing.
    pub fn handle_if_open(&self) -> Option<Arc<Handle>> {
        self.slot.get()
    }

    pub fn release(&self) {
        self.slot.release();
    }

    pub fn share(&self, range: Range<u64>) -> Result<Bytes> {
        self.handle()?.share(range)
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn head(&self, len: u64) -> Result<Vec<u8>> {
        let handle = self.handle()?;
        Ok(handle.read(0..len.min(handle.size()))?.into_owned())
    }

    /// What the file is, if it is plainly something that we do not read.
    pub fn foreign_kind(&self) -> Option<foreign::Foreign> {
        foreign::identify(&self.head(foreign::HEAD_BYTES).ok()?)
    }

    fn is_same(&self, metadata: &Metadata) -> bool {
        matches!(self.origin, Origin::File { stamp, inode: noted, .. }
            if stamp == Stamp::of(metadata) && noted == inode(metadata))
    }

    fn open(&self, len: u64, mmap: bool) -> Result<Handle> {
        let failed = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound => changed(),
            _ => Error::io(&self.path, error),
        };
        let file = File::open(&self.path).map_err(failed)?;
        if !self.is_same(&file.metadata().map_err(failed)?) {
            return Err(changed());
        }
        if mmap && len > 0 {
            // A mapping outlives its descriptor.
            return sys::map(&file).map(Handle::Mapped).map_err(failed);
        }
        Ok(Handle::Positional { file, len, path: self.path.clone() })
    }
}

fn changed() -> Error {
    err!(DataLoss, "the file was changed or removed after the reader opened it").because(Cause::Changed)
}

#[cfg(unix)]
fn inode(metadata: &Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::ino(metadata)
}

#[cfg(not(unix))]
fn inode(_: &Metadata) -> u64 {
    0
}
