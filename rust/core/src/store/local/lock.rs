//! Lets processes take turns, through a file that exists only while one of them has its turn.
//!
//! The lock is on a file of our own, because other programs lock folders for their own ends. It ends
//! with its process. Where files cannot be locked (some network file systems), nobody waits.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::sys;
use crate::Result;
use crate::runtime::interrupt;

pub struct Lock {
    path: PathBuf,
    file: Option<File>,
}

impl Lock {
    pub fn acquire(path: &Path) -> Result<Self> {
        loop {
            // The file may be another user's, and reading it is enough to lock it.
            let created = File::options().write(true).create(true).truncate(false).open(path);
            let Ok(file) = created.or_else(|_| File::open(path)) else {
                return Ok(Self { path: path.to_owned(), file: None });
            };
            let mut has_waited = false;
            while let Err(TryLockError::WouldBlock) = file.try_lock() {
                has_waited = true;
                interrupt::pause()?;
            }
            // The last holder removed this file before it let go, so the lock is now on another.
            let is_removed =
                file.metadata().is_ok_and(|metadata| sys::is_unlinked(&metadata)) && !leads_to(path, &file);
            // NFS renames an open file instead. Some FUSE mounts never give one file the same number
            // twice, so asking this only after a wait keeps the loop from going on for ever.
            let is_renamed = has_waited && !leads_to(path, &file);
            if !is_removed && !is_renamed {
                return Ok(Self { path: path.to_owned(), file: Some(file) });
            }
            // Closing is not enough: a child forked meanwhile shares the lock.
            let _ = file.unlock();
            interrupt::check()?;
        }
    }
}

fn leads_to(path: &Path, file: &File) -> bool {
    match (path.metadata(), file.metadata()) {
        (Ok(named), Ok(opened)) => sys::identity(&named) == sys::identity(&opened),
        _ => false,
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = fs::remove_file(&self.path);
            let _ = file.unlock();
        }
    }
}
