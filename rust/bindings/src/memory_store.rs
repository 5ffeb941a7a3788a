//! The store in memory, for tests.

use std::time::Duration;

use pyo3::prelude::*;
use tensorpack_core::store;

#[pyclass(frozen, module = "tensorpack_rs._native")]
pub struct MemoryStore(store::MemoryStore);

#[pyclass(frozen, get_all, module = "tensorpack_rs._native")]
pub struct Request {
    method: &'static str,
    url: String,
    start: u64,
    stop: u64,
    round: u64,
}

#[pymethods]
impl MemoryStore {
    #[new]
    fn new() -> Self {
        Self(store::MemoryStore::create())
    }

    #[getter]
    fn url(&self) -> String {
        self.0.url()
    }

    fn take_requests(&self) -> Vec<Request> {
        let convert = |store::Request { method, url, range, round }| Request {
            method,
            url,
            start: range.start,
            stop: range.end,
            round,
        };
        self.0.take_requests().into_iter().map(convert).collect()
    }

    fn set_delay(&self, seconds: f64) {
        self.0.set_delay(Duration::from_secs_f64(seconds));
    }

    fn fail_after(&self, successes: Option<u64>) {
        self.0.fail_after(successes);
    }
}
