//! Keeps files open and bytes in memory, within process-wide bounds.
//!
//! The oldest value of a pool goes first. One that is still in use lives on, and its slot can find it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::Result;
use crate::runtime::fork::ForkSafe;
use crate::runtime::interrupt;

/// Leaves room for the program's own files under `ulimit -n 256`.
pub static DESCRIPTORS: Pool = Pool::new(64);
/// Linux allows a process 65,530 mappings by default. Open objects, which cost less, count here too.
pub static MAPPINGS: Pool = Pool::new(8192);
pub static INFLATED: Pool = Pool::new(1 << 30);
/// Bytes that were read before they were needed, from slow stores and from disks.
pub static HELD_FROM_SLOW: Pool = Pool::new(256 << 20);
pub static HELD_FROM_DISK: Pool = Pool::new(8 << 20);

type Kept = Arc<dyn Any + Send + Sync>;

pub struct Pool {
    pub capacity: u64,
    content: ForkSafe<Content>,
}

struct Content {
    /// Each value and its weight, by order of arrival.
    values: BTreeMap<u64, (Kept, u64)>,
    weight: u64,
    arrivals: u64,
}

impl Pool {
    const fn new(capacity: u64) -> Self {
        Self { capacity, content: ForkSafe::new(Content { values: BTreeMap::new(), weight: 0, arrivals: 0 }) }
    }

    /// Gives a ticket for `remove`.
    fn admit(&self, value: Kept, weight: u64) -> u64 {
        // Closing can be slow, so the evicted are dropped after the lock is let go.
        let mut evicted = Vec::new();
        self.content.with(|content| {
            content.weight += weight;
            while content.weight > self.capacity {
                let Some((_, (oldest, its_weight))) = content.values.pop_first() else { break };
                content.weight -= its_weight;
                evicted.push(oldest);
            }
            content.arrivals += 1;
            content.values.insert(content.arrivals, (value, weight));
            content.arrivals
        })
    }

    fn remove(&self, ticket: u64) -> Option<Kept> {
        self.content.with(|content| {
            let (value, weight) = content.values.remove(&ticket)?;
            content.weight -= weight;
            Some(value)
        })
    }
}

/// A value, with the pool that is to keep it and what it counts for there.
pub struct Admission<T> {
    pub value: T,
    pub pool: &'static Pool,
    pub weight: u64,
}

/// One value's place in the cache.
pub struct Slot<T>(ForkSafe<SlotState<T>>);

struct SlotState<T> {
    value: Weak<T>,
    ticket: Option<(&'static Pool, u64)>,
    /// The process in which a thread is making the value. A forked child must not wait for that thread.
    maker: Option<u32>,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(ForkSafe::new(SlotState { value: Weak::new(), ticket: None, maker: None }))
    }
}

impl<T: Send + Sync + 'static> Slot<T> {
    #[inline]
    pub fn get(&self) -> Option<Arc<T>> {
        self.0.with(|slot| slot.value.upgrade())
    }

    /// Threads that ask at once share one call of `make`, which may inflate or download a whole file.
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<Admission<T>>) -> Result<Arc<T>> {
        loop {
            if let Some(value) = self.get() {
                return Ok(value);
            }
            if self.claim() {
                break;
            }
            interrupt::pause()?;
        }
        let Admission { value, pool, weight } =
            make().inspect_err(|_| self.0.with(|slot| slot.maker = None))?;
        let value = Arc::new(value);
        let ticket = Some((pool, pool.admit(value.clone(), weight)));
        self.0.with(|slot| *slot = SlotState { value: Arc::downgrade(&value), ticket, maker: None });
        Ok(value)
    }

    /// Whether it falls to this thread to make the value.
    fn claim(&self) -> bool {
        let process = Some(std::process::id());
        self.0.with(|slot| {
            let is_free = slot.value.strong_count() == 0 && slot.maker != process;
            if is_free {
                slot.maker = process;
            }
            is_free
        })
    }
}

impl<T> Slot<T> {
    /// Lets the value go as soon as nobody uses it.
    pub fn release(&self) {
        if let Some((pool, ticket)) = self.0.with(|slot| slot.ticket.take()) {
            pool.remove(ticket);
        }
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        self.release();
    }
}
