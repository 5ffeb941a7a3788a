//! Keeps sources open, within process-wide bounds on descriptors, mappings and inflated bytes.
//!
//! The oldest handle goes first. One that is still in use stays open, and its slot can find it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Handle;
use crate::Result;
use crate::runtime::fork::ForkSafe;
use crate::runtime::interrupt;

/// Leaves room for the program's own files under `ulimit -n 256`.
const MAX_DESCRIPTORS: u64 = 64;
/// Linux allows a process 65,530 mappings by default.
pub const MAX_MAPPINGS: u64 = 8192;
pub const MAX_INFLATED_BYTES: u64 = 1 << 30;

static DESCRIPTORS: Pool = Pool::new(MAX_DESCRIPTORS);
static MAPPINGS: Pool = Pool::new(MAX_MAPPINGS);
static INFLATED: Pool = Pool::new(MAX_INFLATED_BYTES);

struct Pool {
    capacity: u64,
    held: ForkSafe<Held>,
}

struct Held {
    /// Each handle and its weight, by order of arrival.
    handles: BTreeMap<u64, (Arc<Handle>, u64)>,
    weight: u64,
    arrivals: u64,
}

impl Pool {
    const fn new(capacity: u64) -> Self {
        Self { capacity, held: ForkSafe::new(Held { handles: BTreeMap::new(), weight: 0, arrivals: 0 }) }
    }

    fn admit(handle: &Arc<Handle>) -> (&'static Self, u64) {
        let (pool, weight) = match &**handle {
            Handle::Positional { .. } => (&DESCRIPTORS, 1),
            Handle::Mapped(_) => (&MAPPINGS, 1),
            Handle::Memory(bytes) => (&INFLATED, bytes.len() as u64),
        };
        // Closing can be slow, so the evicted are dropped after the lock is let go.
        let mut evicted = Vec::new();
        let ticket = pool.held.with(|held| {
            held.weight += weight;
            while held.weight > pool.capacity {
                let Some((_, (oldest, weight))) = held.handles.pop_first() else { break };
                held.weight -= weight;
                evicted.push(oldest);
            }
            held.arrivals += 1;
            held.handles.insert(held.arrivals, (handle.clone(), weight));
            held.arrivals
        });
        (pool, ticket)
    }

    fn remove(&self, ticket: u64) -> Option<(Arc<Handle>, u64)> {
        self.held.with(|held| held.handles.remove(&ticket).inspect(|(_, weight)| held.weight -= weight))
    }
}

/// One source's place in the cache.
#[derive(Default)]
pub struct Slot(ForkSafe<SlotState>);

#[derive(Default)]
struct SlotState {
    handle: Weak<Handle>,
    ticket: Option<(&'static Pool, u64)>,
    /// The process in which a thread is opening it. A forked child must not wait for that thread.
    opening: Option<u32>,
}

impl Slot {
    #[inline]
    pub fn get(&self) -> Option<Arc<Handle>> {
        self.0.with(|slot| slot.handle.upgrade())
    }

    /// Threads that ask at once share one call of `open`, which may inflate a whole file.
    pub fn get_or_open(&self, open: impl FnOnce() -> Result<Handle>) -> Result<Arc<Handle>> {
        loop {
            if let Some(handle) = self.get() {
                return Ok(handle);
            }
            let process = Some(std::process::id());
            let claim = |slot: &mut SlotState| {
                slot.handle.strong_count() == 0 && std::mem::replace(&mut slot.opening, process) != process
            };
            if self.0.with(claim) {
                break;
            }
            interrupt::pause()?;
        }
        let opened = open().map(Arc::new);
        let state = opened.as_ref().map_or_else(
            |_| SlotState::default(),
            |handle| SlotState {
                handle: Arc::downgrade(handle),
                ticket: Some(Pool::admit(handle)),
                opening: None,
            },
        );
        self.0.with(|slot| *slot = state);
        opened
    }

    /// Lets the handle close as soon as nobody uses it.
    pub fn release(&self) {
        if let Some((pool, ticket)) = self.0.with(|slot| slot.ticket.take()) {
            pool.remove(ticket);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.release();
    }
}
