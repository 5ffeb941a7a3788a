//! Builds a schedule's batches ahead of their use, on threads that end with the iterator.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::builder::Builder;
use super::schedule::Schedule;
use crate::Result;
use crate::records::{Batch, Records};
use crate::runtime::fork::lock;
use crate::runtime::interrupt::{self, Watch};
use crate::runtime::parallel;

pub struct Prefetcher {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The process that the workers run in.
    process: u32,
    next: u64,
}

struct Shared {
    builder: Builder,
    /// No batch is started while so many are waiting.
    depth: usize,
    stop: Arc<AtomicBool>,
    state: Mutex<State>,
    finished: Condvar,
    taken: Condvar,
}

struct State {
    unclaimed: u64,
    /// A worker's panic is passed on too, or the reader would wait for its batch for ever.
    ready: BTreeMap<u64, thread::Result<Result<Batch>>>,
}

impl Prefetcher {
    /// Starts at step `next`. With a `depth` of zero, each batch is built when it is asked for.
    pub fn new(records: Arc<dyn Records>, schedule: Arc<Schedule>, depth: usize, next: u64) -> Result<Self> {
        let builder = Builder::new(records, schedule, next)?;
        let count =
            if depth == 0 { 0 } else { depth.min(parallel::threads()).max(builder.builds_for_latency()) };
        let shared = Arc::new(Shared {
            builder,
            // One slow batch should not idle the other workers.
            depth: depth.max(count),
            stop: Arc::default(),
            state: Mutex::new(State { unclaimed: next, ready: BTreeMap::new() }),
            finished: Condvar::new(),
            taken: Condvar::new(),
        });
        let mut workers = Vec::new();
        for _ in 0..count {
            let shared = shared.clone();
            let work = move || interrupt::watching(Watch::Flag(shared.stop.clone()), || shared.work());
            // If the system refuses a thread, the others do its share.
            workers.extend(thread::Builder::new().name("tensorpack-load".into()).spawn(work));
        }
        Ok(Self { shared, workers, process: std::process::id(), next })
    }

    pub fn advance(&mut self) -> Result<Option<Batch>> {
        if self.process != std::process::id() {
            let Builder { records, schedule, .. } = &self.shared.builder;
            *self = Self::new(records.clone(), schedule.clone(), self.shared.depth, self.next)?;
        }
        let builder = &self.shared.builder;
        let step = self.next;
        if step >= builder.schedule.steps() {
            return Ok(None);
        }
        let batch =
            if self.workers.is_empty() { builder.build(step)? } else { self.shared.wait_for(step)? };
        builder.finish(step);
        self.next += 1;
        Ok(Some(batch))
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The workers stayed in the parent, perhaps with the lock. Their count keeps `shared` alive.
            std::mem::forget(std::mem::take(&mut self.workers));
            return;
        }
        let state = lock(&self.shared.state);
        self.shared.stop.store(true, Relaxed);
        drop(state);
        self.shared.taken.notify_all();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn work(&self) {
        while let Some(step) = self.claim() {
            let build = || self.builder.build(step);
            // With several workers the cores are busy, so a batch is built on one.
            let batch = catch_unwind(AssertUnwindSafe(|| {
                if self.depth > 1 { parallel::as_worker(build) } else { build() }
            }));
            lock(&self.state).ready.insert(step, batch);
            self.finished.notify_one();
        }
    }

    /// Waits for room, and gives the next step that nobody is building.
    fn claim(&self) -> Option<u64> {
        let must_wait = |state: &mut State| state.ready.len() >= self.depth && !self.stop.load(Relaxed);
        let mut state =
            self.taken.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner);
        let step = state.unclaimed;
        if self.stop.load(Relaxed) || step >= self.builder.schedule.steps() {
            return None;
        }
        state.unclaimed += 1;
        Some(step)
    }

    fn wait_for(&self, step: u64) -> Result<Batch> {
        loop {
            let is_pending = |state: &mut State| !state.ready.contains_key(&step);
            let waited =
                self.finished.wait_timeout_while(lock(&self.state), interrupt::POLL_INTERVAL, is_pending);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let built = state.ready.remove(&step);
            drop(state);
            if let Some(built) = built {
                self.taken.notify_all();
                return built.unwrap_or_else(|panic| resume_unwind(panic));
            }
            interrupt::check()?;
        }
    }
}
