//! What a folder or a glob holds, for `verify`.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tensorpack_core::open;
use tensorpack_core::store::StorageOptions;

use crate::call::{Result, detached, to_object};
use crate::reader::Reader;

#[pyclass(frozen, get_all, module = "tensorpack_rs._native")]
pub struct Inventory {
    tensors: Vec<Py<Reader>>,
    records: Vec<OsString>,
    problems: Vec<Py<PyAny>>,
    /// Each path with the reason.
    passed_over: Vec<(OsString, String)>,
}

#[pymethods]
impl Inventory {
    #[new]
    fn new(py: Python, path: PathBuf, storage: StorageOptions) -> Result<Self> {
        let found = detached(py, || open::Inventory::of(&path, &storage))?;
        let wrap = |reader| Py::new(py, Reader::wrapping(reader, &storage));
        Ok(Self {
            tensors: found.tensors.into_iter().map(wrap).collect::<PyResult<_>>()?,
            records: found.records.iter().map(|file| file.with_query()).collect(),
            problems: found.problems.into_iter().map(|error| to_object(py, error)).collect(),
            passed_over: found
                .passed_over
                .into_iter()
                .map(|(file, reason)| (file.path().into(), reason))
                .collect(),
        })
    }
}
