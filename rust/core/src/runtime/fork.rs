//! State shared between threads that stays usable in a forked child.
//!
//! A child inherits locks but not the threads that hold them. So lazy values are lock-free
//! (`OnceBox`), and a thread holds a gate while it uses any other shared state. `fork` takes all the
//! gates. Threads have different gates, so that they do not wait for each other here.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each has cache lines of its own.
#[repr(align(128))]
struct Gate(Mutex<()>);

static GATES: [Gate; 64] = [const { Gate(Mutex::new(())) }; 64];
static THREADS_SEEN: AtomicUsize = AtomicUsize::new(0);
thread_local!(static OWN_GATE: usize = THREADS_SEEN.fetch_add(1, Relaxed) % GATES.len());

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
        let _gate = lock(&GATES[OWN_GATE.with(|number| *number)].0);
        action(&mut lock(&self.0))
    }
}

#[cfg(unix)]
pub fn install_handlers() {
    use std::cell::Cell;

    thread_local!(static HELD: Cell<Vec<MutexGuard<'static, ()>>> = const { Cell::new(Vec::new()) });
    extern "C" fn before() {
        HELD.set(GATES.iter().map(|gate| lock(&gate.0)).collect());
    }
    extern "C" fn after() {
        HELD.set(Vec::new());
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
