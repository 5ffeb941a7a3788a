//! A reader of XLA packed literals.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tensorpack_core::io::Source;
use tensorpack_core::open;
use tensorpack_core::store::paths;
use tensorpack_core::tensor::DType;

use crate::arrays::{self, Array, Target};
use crate::call::{Result, detached};
use crate::{PickledStamp, pickle_stamp, unpickle_stamp};

#[pyclass(frozen, module = "tensorpack_rs._native")]
pub struct LiteralReader(open::LiteralReader);

#[pymethods]
impl LiteralReader {
    /// Without a `stamp`, whichever file is there.
    #[new]
    fn new(py: Python, path: PathBuf, stamp: PickledStamp, cursor: u64) -> Result<Self> {
        detached(py, || {
            let path = paths::absolute(&path)?;
            let source = match unpickle_stamp(stamp) {
                None => Source::file(&path, false)?,
                stamp => Source::again(&path, stamp, false)?,
            };
            open::LiteralReader::new(source, cursor).map(Self)
        })
    }

    fn state(&self) -> (OsString, PickledStamp, u64) {
        (self.0.source.path().into(), pickle_stamp(self.0.source.stamp()), self.0.cursor())
    }

    fn is_exhausted(&self) -> Result<bool> {
        Ok(self.0.is_exhausted()?)
    }

    fn read<'py>(&self, py: Python<'py>, dtype: &str, shape: Vec<u64>) -> Result<Array<'py>> {
        let dtype = DType::from_name(dtype)?;
        let literal = self.0.advance(dtype, &shape)?;
        let read = || {
            let mut target = Target::new(arrays::descr(py, dtype)?, &shape)?;
            detached(py, || self.0.fill(&literal, target.bytes())).map(|()| target.into_array(py))
        };
        read().inspect_err(|_| self.0.retreat(&literal))
    }
}
