//! Builds a schedule's batches ahead of their use, on threads that end with the iterator.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::schedule::Schedule;
use crate::io::Handle;
use crate::records::{Batch, RecordFile, Records};
use crate::runtime::fork::lock;
use crate::runtime::interrupt::{self, Watch};
use crate::runtime::parallel;
use crate::{Context, Result};

pub struct Prefetcher {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The process that the workers run in.
    process: u32,
    next: u64,
}

struct Shared {
    records: Arc<dyn Records>,
    schedule: Arc<Schedule>,
    /// No batch is started while so many are waiting.
    depth: usize,
    stop: Arc<AtomicBool>,
    state: Mutex<State>,
    finished: Condvar,
    taken: Condvar,
}

struct State {
    unclaimed: u64,
    ready: BTreeMap<u64, Result<Batch>>,
    /// The inflated files of the present windows, each with the last step that needs it. They are
    /// held here, so that a window larger than the cache is still inflated once.
    pinned: BTreeMap<usize, (u64, Arc<Handle>)>,
}

impl Prefetcher {
    /// Starts at step `next`. With a `depth` of zero, each batch is built when it is asked for.
    pub fn new(records: Arc<dyn Records>, schedule: Arc<Schedule>, depth: usize, next: u64) -> Self {
        let state = Mutex::new(State { unclaimed: next, ready: BTreeMap::new(), pinned: BTreeMap::new() });
        let (stop, finished, taken) = Default::default();
        let shared = Arc::new(Shared { records, schedule, depth, stop, state, finished, taken });
        let spawn = |_| {
            let shared = shared.clone();
            let work = move || interrupt::watching(Watch::Flag(shared.stop.clone()), || shared.work());
            thread::Builder::new().name("tensorpack-load".into()).spawn(work).ok()
        };
        let workers = (0..depth.min(parallel::threads())).filter_map(spawn).collect();
        Self { shared, workers, process: std::process::id(), next }
    }

    pub fn advance(&mut self) -> Result<Option<Batch>> {
        if self.process != std::process::id() {
            *self = Self::new(
                self.shared.records.clone(),
                self.shared.schedule.clone(),
                self.shared.depth,
                self.next,
            );
        }
        let (shared, step) = (&self.shared, self.next);
        if step >= shared.schedule.steps() {
            return Ok(None);
        }
        let batch = if self.workers.is_empty() { shared.build(step) } else { shared.wait_for(step) }?;
        let unpinned = |_: &usize, (last_step, _): &mut (u64, Arc<Handle>)| *last_step > step;
        lock(&shared.state).pinned.retain(unpinned);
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
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn work(&self) {
        loop {
            let must_wait = |state: &mut State| state.ready.len() >= self.depth && !self.stop.load(Relaxed);
            let mut state =
                self.taken.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner);
            let step = state.unclaimed;
            if self.stop.load(Relaxed) || step >= self.schedule.steps() {
                return;
            }
            state.unclaimed += 1;
            drop(state);
            let batch = self.build(step);
            lock(&self.state).ready.insert(step, batch);
            self.finished.notify_one();
        }
    }

    fn wait_for(&self, step: u64) -> Result<Batch> {
        loop {
            let is_pending = |state: &mut State| !state.ready.contains_key(&step);
            let waited =
                self.finished.wait_timeout_while(lock(&self.state), interrupt::POLL_INTERVAL, is_pending);
            let batch = waited.unwrap_or_else(PoisonError::into_inner).0.ready.remove(&step);
            if let Some(batch) = batch {
                self.taken.notify_one();
                return batch;
            }
            interrupt::check()?;
        }
    }

    fn build(&self, step: u64) -> Result<Batch> {
        self.pin_window(step)?;
        let gather = || self.records.gather(&self.schedule.indices(step));
        if self.depth > 1 { parallel::as_worker(gather) } else { gather() }
    }

    fn pin_window(&self, step: u64) -> Result<()> {
        let mut compressed = Vec::new();
        for (number, last_step) in self.schedule.open_files(step) {
            let Some(file) = self.records.files().get(number) else { continue };
            if file.compression().in_file(file.path())?.is_some()
                && !lock(&self.state).pinned.contains_key(&number)
            {
                compressed.push((number, last_step, file));
            }
        }
        let pin = |(number, last_step, file): (usize, u64, &RecordFile), _: &mut Vec<u8>| {
            let plain = file.plain()?;
            let handle = plain.handle().in_file(file.path())?;
            lock(&self.state).pinned.insert(number, (last_step, handle));
            plain.release();
            Ok(())
        };
        parallel::map(compressed, u64::MAX, pin).map(drop)
    }
}
