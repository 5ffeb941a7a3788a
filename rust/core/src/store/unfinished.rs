//! The uploads that are under way, so that a process can clean up after the threads that it ends.

use std::collections::BTreeMap;

use crate::runtime::fork::ForkSafe;
use crate::{Error, Result};

type Abort = Box<dyn FnOnce() + Send>;

struct Registry {
    /// How to abort each upload, and the process that started it.
    uploads: BTreeMap<u64, (u32, Abort)>,
    next_number: u64,
    is_exiting: bool,
}

static REGISTRY: ForkSafe<Registry> =
    ForkSafe::new(Registry { uploads: BTreeMap::new(), next_number: 0, is_exiting: false });

/// Aborts its upload when it is dropped, unless that was committed.
pub(super) struct Guard {
    number: u64,
    /// A forked child inherits the guard, but the upload is still its parent's.
    process: u32,
}

impl Guard {
    pub fn new(abort: impl FnOnce() + Send + 'static) -> Result<Self> {
        let process = std::process::id();
        let (number, is_exiting) = REGISTRY.with(|registry| {
            registry.next_number += 1;
            registry.uploads.insert(registry.next_number, (process, Box::new(abort)));
            (registry.next_number, registry.is_exiting)
        });
        let guard = Self { number, process };
        if is_exiting { Err(Error::cancelled()) } else { Ok(guard) }
    }

    /// Says that the upload was committed.
    pub fn disarm(self) {
        self.unregister();
    }

    fn unregister(&self) -> Option<Abort> {
        let (_, abort) = REGISTRY.with(|registry| registry.uploads.remove(&self.number))?;
        Some(abort)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.process == std::process::id()
            && let Some(abort) = self.unregister()
        {
            abort();
        }
    }
}

/// Aborts this process's uploads and refuses new ones. Their files stay as a kill would leave them.
pub fn abort_all() {
    let uploads = REGISTRY.with(|registry| {
        registry.is_exiting = true;
        std::mem::take(&mut registry.uploads)
    });
    for (process, abort) in uploads.into_values() {
        if process == std::process::id() {
            abort();
        } else {
            std::mem::forget(abort);
        }
    }
}
