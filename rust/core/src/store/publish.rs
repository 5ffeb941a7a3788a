//! All-or-nothing writing: a file is built under a hidden name beside its target, then renamed.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::paths;
use crate::runtime::interrupt;
use crate::{Error, Result};

/// A temporary file, which is removed unless it is published.
pub struct Staged {
    path: Option<TempPath>,
    /// A forked child inherits this value, but the file is still its parent's.
    owner: u32,
}

impl Staged {
    /// Makes an empty file, and any missing folders, on the way to `target`.
    pub fn create(target: &Path) -> Result<(Self, File)> {
        if let Ok(metadata) = target.metadata() {
            paths::require_regular(target, &metadata)?;
        }
        let failed = |error| Error::io(target, error);
        fs::create_dir_all(paths::folder_of(target)).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => failed(ErrorKind::NotADirectory.into()),
            _ => failed(error),
        })?;
        // Opened the ordinary way, so that the umask decides its permissions.
        Self::make(target, |path| File::create_new(path)).map_err(failed)
    }

    fn make<T>(target: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        // The process id keeps forked children, which share a random state, from trying the same names.
        let owner = std::process::id();
        let prefix = format!(".tensorpack-{owner}-");
        let made = Builder::new().prefix(&prefix).suffix(".tmp").make_in(paths::folder_of(target), create)?;
        let (value, path) = made.into_parts();
        Ok((Self { path: Some(path), owner }, value))
    }

    pub fn path(&self) -> &Path {
        self.path.as_deref().unwrap_or(Path::new(""))
    }

    pub fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }

    /// The same content under a second temporary name: a hard link, or a copy where there are none.
    pub fn duplicate(&self, durable: bool) -> Result<Self> {
        let original = self.path();
        if let Ok((link, ())) = Self::make(original, |path| fs::hard_link(original, path)) {
            return Ok(link);
        }
        let (copy, mut file) = Self::create(original)?;
        let copied = File::open(original).and_then(|mut from| io::copy(&mut from, &mut file));
        copied
            .and_then(|_| if durable { file.sync_data() } else { Ok(()) })
            .map_err(|e| Error::io(original, e))?;
        Ok(copy)
    }

    pub fn publish(mut self, target: &Path) -> Result<()> {
        let renamed = self.path.take().map_or(Ok(()), |path| path.persist(target));
        renamed.map_err(|failure| Error::io(target, failure.error))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.path.take());
        }
    }
}

/// The folder that a writer publishes in, locked so that two writers' renames do not interleave.
///
/// The lock is on the folder itself: it leaves no file behind and ends with its process. Where a
/// folder cannot be opened or locked (Windows, some network file systems) writers go without.
pub struct Folder {
    path: PathBuf,
    file: Option<File>,
    durable: bool,
    /// A signal handler that saved in this folder would wait for the lock for ever.
    _shield: interrupt::Shield,
}

impl Folder {
    pub fn lock(target: &Path, durable: bool) -> Result<Self> {
        let path = paths::folder_of(target).to_owned();
        let file = File::open(&path).ok();
        // This is the last moment at which Ctrl-C leaves the old content.
        interrupt::check()?;
        while let Some(Err(TryLockError::WouldBlock)) = file.as_ref().map(File::try_lock) {
            interrupt::pause()?;
        }
        Ok(Self { path, file, durable, _shield: interrupt::Shield::raise() })
    }

    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// Makes the renames so far survive a power cut, ahead of any that follow.
    pub fn sync(&self) -> Result<()> {
        match self.file.as_ref().filter(|_| self.durable).map(File::sync_all) {
            Some(Err(error)) if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                Err(Error::io(&self.path, error))
            }
            _ => Ok(()),
        }
    }

    pub fn publish(&self, staged: Staged, target: &Path) -> Result<()> {
        staged.publish(target)?;
        self.sync()
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io(path, error)),
            _ => Ok(()),
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile shares the lock.
        let _ = self.file.as_ref().map(File::unlock);
    }
}
