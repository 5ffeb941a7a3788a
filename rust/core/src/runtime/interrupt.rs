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

/// Fails once the work should stop. Long loops call this every few milliseconds.
pub fn check() -> Result<()> {
    let watch = WATCH.take();
    let result = match &watch {
        Some(Watch::Flag(stop)) if stop.load(Ordering::Relaxed) => Err(Error::Cancelled),
        Some(Watch::Poll(poll)) if poll_is_due() => poll(),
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
    let (now, last) = (Instant::now(), POLLED.get());
    let due = last.is_some_and(|last| now - last >= POLL_INTERVAL);
    if due || last.is_none() {
        POLLED.set(Some(now));
    }
    due
}
