//! Lets the core ask botocore and google-auth for credentials.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorpack_core::Error;
use tensorpack_core::store::credentials::Found;

use crate::interpreter;

/// This is the one call to Python that a thread of ours may make: a loader runs for longer than a
/// token lasts. `interpreter::call` makes that safe at exit.
pub fn look_up(scheme: &str) -> tensorpack_core::Result<Option<Found>> {
    let ask = |py: Python| {
        let import = py.import("importlib")?.getattr("import_module")?;
        let module = interpreter::call(&import, &PyTuple::new(py, ["tensorpack_rs._common.credentials"])?)?;
        interpreter::call(&module.getattr("look_up")?, &PyTuple::new(py, [scheme])?)?.extract()
    };
    Python::try_attach(ask).ok_or_else(Error::cancelled)?.map_err(Error::external)
}
