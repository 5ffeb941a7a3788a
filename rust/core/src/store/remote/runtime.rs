//! The async runtime and the clients, made on first use and once a process.
//!
//! A forked child that used its parent's runtime or connections would hang. So each is kept under the
//! id of its process, and those of a parent are never used or dropped.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::settings::Settings;
use crate::Result;
use crate::runtime::fork::ForkSafe;
use crate::runtime::{interrupt, parallel};
use crate::store::Costs;

/// The most reads that a process has in flight, each of which takes a descriptor.
const MOST_READS: usize = Costs::OBJECT_STORE.in_flight;
/// These threads only move bytes between sockets and the threads that wait for them.
const MOST_THREADS: usize = 8;

pub struct Runtime {
    pub tokio: tokio::runtime::Runtime,
    pub reads: Semaphore,
}

static RUNTIMES: ForkSafe<BTreeMap<u32, &'static Runtime>> = ForkSafe::new(BTreeMap::new());

pub fn runtime() -> Result<&'static Runtime> {
    let process = std::process::id();
    if let Some(runtime) = RUNTIMES.with(|runtimes| runtimes.get(&process).copied()) {
        return Ok(runtime);
    }
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, which no store requires")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(parallel::threads().min(MOST_THREADS)).thread_name("tensorpack-net").enable_all();
    let tokio =
        builder.build().map_err(|error| err!(OutOfMemory, "cannot start the network threads: {error}"))?;
    // Of threads that race here, the losers drop theirs, outside the lock.
    let mut made = Some(Box::new(Runtime { tokio, reads: Semaphore::new(MOST_READS) }));
    Ok(RUNTIMES.with(|runtimes| {
        *runtimes.entry(process).or_insert_with(|| Box::leak(made.take().expect("just made")))
    }))
}

/// Runs `future` on this thread, which still hears Ctrl-C.
pub fn wait<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime()?;
    let mut future = pin!(future);
    loop {
        // A signal handler may use a store too, so it must not run within `block_on`.
        match runtime
            .tokio
            .block_on(async { tokio::time::timeout(interrupt::POLL_INTERVAL, &mut future).await })
        {
            Ok(result) => return result,
            Err(_) => interrupt::check()?,
        }
    }
}

/// One client for each process and each distinct `Settings`.
pub struct Clients<T>(ForkSafe<BTreeMap<ClientKey, Arc<T>>>);

type ClientKey = (u32, Arc<Settings>);

impl<T> Clients<T> {
    pub const fn new() -> Self {
        Self(ForkSafe::new(BTreeMap::new()))
    }

    pub fn get_or_build(
        &self,
        settings: &Arc<Settings>,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (std::process::id(), settings.clone());
        if let Some(client) = self.0.with(|clients| clients.get(&key).cloned()) {
            return Ok(client);
        }
        runtime()?;
        let built = Arc::new(build()?);
        Ok(self.0.with(|clients| clients.entry(key).or_insert_with(|| built.clone()).clone()))
    }
}
