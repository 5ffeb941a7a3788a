//! Stops long calls. Whoever starts work on a thread says how to tell that it is no longer wanted.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How often a `Watch::Poll` is asked. It may have to wait for Python's GIL, so not on every check.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub enum Watch {
    Flag(Arc<AtomicBool>),
    Poll(fn() -> Result<()>),
    /// What a poll reported. It reports that only once.
    Failed(Error),
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
    static POLLED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs `work`, during which `check` consults `watch`.
pub fn watching<T>(watch: Watch, work: impl FnOnce() -> T) -> T {
    let outer = WATCH.replace(Some(watch));
    POLLED.set(None);
    let result = work();
    WATCH.set(outer);
    result
}

/// Runs `work` under `Watch::Poll`. An interruption is the result even if `work` passed over it.
pub fn polling<T>(poll: fn() -> Result<()>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    watching(Watch::Poll(poll), || {
        let result = work();
        if let Some(Watch::Failed(error)) = WATCH.take() { Err(error) } else { result }
    })
}

/// While this lives, nothing interrupts its thread, and none of the caller's code runs there.
pub struct Shield(Option<Watch>);

impl Shield {
    pub fn raise() -> Self {
        Self(WATCH.take())
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        WATCH.set(self.0.take());
    }
}

/// Fails once the work should stop. Long loops call this every few milliseconds.
pub fn check() -> Result<()> {
    let mut watch = WATCH.take();
    let result = match &watch {
        Some(Watch::Flag(stop)) if stop.load(Ordering::Relaxed) => Err(Error::cancelled()),
        Some(Watch::Poll(poll)) if poll_is_due() => {
            poll().inspect_err(|error| watch = Some(Watch::Failed(error.clone())))
        }
        Some(Watch::Failed(error)) => Err(error.clone()),
        _ => Ok(()),
    };
    WATCH.set(watch);
    result
}

/// Sleeps briefly, for a loop that waits on another thread or process.
pub fn pause() -> Result<()> {
    std::thread::sleep(Duration::from_micros(200));
    check()
}

fn poll_is_due() -> bool {
    let now = Instant::now();
    let last = POLLED.get();
    let due = last.is_some_and(|last| now - last >= POLL_INTERVAL);
    if due || last.is_none() {
        POLLED.set(Some(now));
    }
    due
}
