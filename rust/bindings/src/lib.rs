//! `tensorpack_rs._native`: the core's classes for the Python layer, which alone is public.

mod arrays;
mod call;
mod columns;
mod items;
mod literal;
mod loader;
mod reader;
mod record_writer;
mod records;
mod writer;

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorpack_core::io::Stamp;
use tensorpack_core::{formats, open, runtime, save};

use call::{Result, detached};

/// A file's size and modification time, as pickles hold them.
type PickledStamp = Option<(u64, i64)>;

fn pickle_stamp(stamp: Option<Stamp>) -> PickledStamp {
    stamp.map(|stamp| (stamp.size, stamp.modified_nanos))
}

fn unpickle_stamp(stamp: PickledStamp) -> Option<Stamp> {
    stamp.map(|(size, modified_nanos)| Stamp { size, modified_nanos })
}

#[pyfunction]
fn set_threads(cap: usize) {
    runtime::parallel::set_threads(cap);
}

#[pyfunction]
fn inflation_limit(compressed_size: u64) -> u64 {
    tensorpack_core::io::inflation_limit(compressed_size)
}

#[pyfunction]
fn merge_shards(py: Python, path: PathBuf) -> Result<()> {
    detached(py, || save::merge_shards(&path))
}

#[pyfunction]
fn latest_checkpoint(py: Python, state: PathBuf) -> Result<Option<std::ffi::OsString>> {
    Ok(detached(py, || open::latest_checkpoint(&state))?.map(PathBuf::into_os_string))
}

/// The key and name of each variable in an object graph, and whether it is optimizer state.
#[pyfunction]
fn object_graph_variables(py: Python, message: &[u8]) -> Result<Vec<(String, String, bool)>> {
    let variables = detached(py, || formats::object_graph::variables(message))?;
    Ok(variables.into_iter().map(|found| (found.key, found.name, found.is_optimizer_state)).collect())
}

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        inflation_limit, latest_checkpoint,
        literal::LiteralReader,
        loader::{Prefetcher, Schedule},
        merge_shards, object_graph_variables,
        reader::Reader,
        record_writer::RecordWriter,
        records::{Cursor, Records},
        set_threads,
        writer::{StagedFile, Writer, check_item, save_shards},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const IS_OPTIMIZED: bool = !cfg!(debug_assertions);
    #[pymodule_export]
    const MAX_INFLATED_BYTES: u64 = tensorpack_core::io::cache::MAX_INFLATED_BYTES;

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        tensorpack_core::initialize();
        super::arrays::initialize(module.py())
    }
}
