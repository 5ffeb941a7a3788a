//! Reads a file of a slow store from front to back, with requests in flight ahead of the reader.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::bytes::Bytes;
use super::handle::Handle;
use crate::Result;
use crate::memory::zeroed;
use crate::runtime::interrupt::{self, Watch};

/// A reader that only wants to see what kind of file this is gets no more.
const FIRST_BYTES: u64 = 64 << 10;
/// The distance ahead is this many times what has been read so far.
const GROWTH: u64 = 32;
const MOST_AHEAD: u64 = 192 << 20;
const REQUEST_BYTES: Range<u64> = 256 << 10..4 << 20;
/// For all readers of the process together. Each may have one request in spite of it.
const MOST_AHEAD_IN_ALL: u64 = 256 << 20;

static AHEAD_IN_ALL: AtomicU64 = AtomicU64::new(0);

pub(super) struct ReadAhead {
    handle: Arc<Handle>,
    /// Consecutive ranges. The first is the one that is being read.
    queue: VecDeque<Pending>,
    /// The bytes that were read since the last jump.
    consumed: u64,
    spare_buffers: Vec<Vec<u8>>,
    /// A forked child inherits the queue, but not the threads that fill it.
    process: u32,
}

/// A request on a thread of its own, which dropping it cancels.
struct Pending {
    range: Range<u64>,
    reply: Arc<OnceLock<Result<Bytes>>>,
    stop: Arc<AtomicBool>,
}

impl ReadAhead {
    pub fn new(handle: Arc<Handle>) -> Self {
        Self {
            handle,
            queue: VecDeque::new(),
            consumed: 0,
            spare_buffers: Vec::new(),
            process: std::process::id(),
        }
    }

    /// Some of the bytes from `offset` on, and none only at the end. Offsets must not go back.
    pub fn bytes_at(&mut self, offset: u64) -> Result<Bytes> {
        let size = self.handle.size();
        if offset >= size {
            return Ok(Vec::new().into());
        }
        self.pass_to(offset);
        if self.queue.is_empty() && self.consumed == 0 {
            let first = offset..size.min(offset + FIRST_BYTES);
            let reply = Ok(self.handle.share(first.clone())?);
            self.queue.push_back(Pending::new(first, Arc::new(reply.into())));
        }
        self.request_more(offset)?;
        let first = self.queue.front().expect("there is always one request");
        loop {
            match first.reply.get() {
                Some(Ok(bytes)) => return Ok(bytes.slice((offset - first.range.start) as usize..usize::MAX)),
                Some(Err(error)) => {
                    let error = error.clone();
                    // The next call asks again.
                    self.queue.clear();
                    return Err(error);
                }
                None => interrupt::pause()?,
            }
        }
    }

    /// Lets go of what lies before `offset`.
    fn pass_to(&mut self, offset: u64) {
        if self.process != std::process::id() {
            self.process = std::process::id();
            self.queue.clear();
        }
        let has_jumped = self.queue.back().is_some_and(|last| offset > last.range.end + FIRST_BYTES);
        while self.queue.front().is_some_and(|first| first.range.end <= offset) {
            let mut passed = self.queue.pop_front().expect("just seen");
            self.consumed += passed.range.end - passed.range.start;
            let reply = Arc::get_mut(&mut passed.reply).and_then(OnceLock::take);
            if let Some(buffer) = reply.and_then(|reply| reply.ok()?.into_buffer())
                && buffer.len() as u64 == REQUEST_BYTES.end
            {
                self.spare_buffers.push(buffer);
            }
        }
        if has_jumped {
            self.consumed = 0;
        }
    }

    fn request_more(&mut self, offset: u64) -> Result<()> {
        let distance = self.consumed.saturating_mul(GROWTH).min(MOST_AHEAD);
        let in_flight = self.handle.costs().in_flight;
        let size = (distance / 16).clamp(REQUEST_BYTES.start, REQUEST_BYTES.end);
        loop {
            let start = self.queue.back().map_or(offset, |last| last.range.end);
            let has_room = start < offset + distance
                && self.queue.len() < in_flight
                && AHEAD_IN_ALL.load(Relaxed) < MOST_AHEAD_IN_ALL;
            if start >= self.handle.size() || !(has_room || self.queue.is_empty()) {
                return Ok(());
            }
            self.request(start..self.handle.size().min(start + size))?;
        }
    }

    fn request(&mut self, range: Range<u64>) -> Result<()> {
        let len = (range.end - range.start) as usize;
        let mut buffer = match self.spare_buffers.pop() {
            Some(spare) => spare,
            None => zeroed(len)?,
        };
        buffer.truncate(len);
        let pending = Pending::new(range.clone(), Arc::default());
        let handle = self.handle.clone();
        let reply = pending.reply.clone();
        let watch = Watch::Flag(pending.stop.clone());
        let fetch = move || {
            let read = interrupt::watching(watch, || handle.read_into(range.start, &mut buffer));
            reply.get_or_init(|| read.map(|()| buffer.into()));
        };
        let spawned = std::thread::Builder::new().name("tensorpack-read".into()).spawn(fetch);
        spawned.map_err(|error| err!(OutOfMemory, "cannot start a thread: {error}"))?;
        self.queue.push_back(pending);
        Ok(())
    }
}

impl Pending {
    fn new(range: Range<u64>, reply: Arc<OnceLock<Result<Bytes>>>) -> Self {
        AHEAD_IN_ALL.fetch_add(range.end - range.start, Relaxed);
        Self { range, reply, stop: Arc::default() }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        AHEAD_IN_ALL.fetch_sub(self.range.end - self.range.start, Relaxed);
    }
}

/// The bytes of a file in order, from whichever kind of store.
pub(super) struct Sequential {
    pub handle: Arc<Handle>,
    read_ahead: Option<ReadAhead>,
}

impl Sequential {
    pub fn new(handle: Arc<Handle>) -> Self {
        let read_ahead = handle.costs().is_slow().then(|| ReadAhead::new(handle.clone()));
        Self { handle, read_ahead }
    }

    /// Up to `len` bytes from `offset` on, and none only at the end.
    pub fn share(&mut self, offset: u64, len: u64) -> Result<Bytes> {
        match &mut self.read_ahead {
            Some(read_ahead) => Ok(read_ahead.bytes_at(offset)?.slice(0..len as usize)),
            None => self.handle.share(offset..self.handle.size().min(offset + len)),
        }
    }

    /// Like `share`, into the front of `out`. Gives the count.
    pub fn read(&mut self, offset: u64, out: &mut [u8]) -> Result<usize> {
        if self.read_ahead.is_some() {
            let bytes = self.share(offset, out.len() as u64)?;
            out[..bytes.len()].copy_from_slice(&bytes);
            return Ok(bytes.len());
        }
        let count = out.len().min((self.handle.size() - offset) as usize);
        self.handle.read_into(offset, &mut out[..count])?;
        Ok(count)
    }
}
