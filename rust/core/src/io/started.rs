//! Starts a read that is waited for later.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use super::handle::Handle;
use crate::Result;
use crate::runtime::interrupt::{self, Watch};
use crate::store::StartedRead;

/// Fills `buffer` in the store's own way or, where it has none, on a new thread.
pub fn start_read(handle: &Arc<Handle>, offset: u64, mut buffer: Vec<u8>) -> Result<Box<dyn StartedRead>> {
    if let Some(reader) = handle.background_for(&(offset..offset + buffer.len() as u64)) {
        return reader.start_read(offset, buffer);
    }
    let handle = handle.clone();
    let stop = Arc::new(AtomicBool::new(false));
    let watch = Watch::Flag(stop.clone());
    let read = move || {
        interrupt::watching(watch, || handle.read_into(offset, &mut buffer))?;
        Ok(buffer)
    };
    let spawned = thread::Builder::new().name("tensorpack-read".into()).spawn(read);
    let thread = spawned.map_err(|error| err!(OutOfMemory, "cannot start a thread: {error}"))?;
    Ok(Box::new(ReadThread { thread: Some(thread), stop, process: std::process::id() }))
}

struct ReadThread {
    thread: Option<JoinHandle<Result<Vec<u8>>>>,
    stop: Arc<AtomicBool>,
    process: u32,
}

impl StartedRead for ReadThread {
    fn finish(mut self: Box<Self>) -> Result<Vec<u8>> {
        while self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            interrupt::pause()?;
        }
        let thread = self.thread.take().expect("a read is finished once");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for ReadThread {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if self.process != std::process::id() {
            // The thread stayed in the parent, so a forked child cannot detach it.
            std::mem::forget(self.thread.take());
        }
    }
}
