//! State shared between threads that stays usable in a forked child.
//!
//! A child inherits locks but not the threads that hold them. So lazy values are lock-free
//! (`OnceBox`), and all other shared state sits behind one gate, which `fork` itself takes.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};

static GATE: Mutex<()> = Mutex::new(());

/// Locks a mutex whose holders never panic with its content half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mutex that is never held across a `fork`.
#[derive(Default)]
pub struct ForkSafe<T>(Mutex<T>);

impl<T> ForkSafe<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `action` must be short, and must not use another `ForkSafe`.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let _gate = lock(&GATE);
        action(&mut lock(&self.0))
    }
}

#[cfg(unix)]
pub fn install_handlers() {
    use std::cell::Cell;

    thread_local!(static HELD: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) });
    extern "C" fn before() {
        HELD.set(Some(lock(&GATE)));
    }
    extern "C" fn after() {
        HELD.set(None);
    }

    static INSTALLED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handlers take no arguments and cannot unwind, and they outlive the process's
    // forks because Python never unloads an extension. `after` runs on the thread that ran `before`.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(after), Some(after));
    });
}

#[cfg(not(unix))]
pub fn install_handlers() {}
