//! Calls into the core: the GIL is let go, Ctrl-C is heard, and errors become exceptions.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use tensorpack_core::Error;
use tensorpack_core::runtime::interrupt;

/// Lets `?` take the errors of both sides.
pub struct Failure(Error);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(Error::External(Arc::new(error)))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| exception(py, failure.0).unwrap_or_else(|error| error))
    }
}

pub fn detached<T: Send>(py: Python, work: impl Send + FnOnce() -> tensorpack_core::Result<T>) -> Result<T> {
    let poll = || Python::attach(|py| py.check_signals()).map_err(|error| Failure::from(error).0);
    Ok(py.detach(|| interrupt::polling(poll, work))?)
}

/// An error as a value, for the calls that list problems instead of raising.
pub fn to_object(py: Python, error: Error) -> Py<PyAny> {
    PyErr::from(Failure(error)).into_value(py).into_any()
}

fn exception(py: Python, error: Error) -> PyResult<PyErr> {
    let (class, message) = match error {
        Error::DataLoss(message) => ("DataLossError", message),
        Error::Format(message) => ("FormatError", message),
        Error::NotFound(message) => ("NotFoundError", message),
        Error::InvalidArgument(message) => ("InvalidArgumentError", message),
        Error::OutOfRange(message) => ("OutOfRangeError", message),
        Error::Unimplemented(message) => ("UnimplementedError", message),
        Error::OutOfMemory(message) => return Ok(PyMemoryError::new_err(message)),
        Error::Io { path, source } => return os_error(py, &path, &source),
        Error::Cancelled => return Ok(PyKeyboardInterrupt::new_err(())),
        Error::External(error) => {
            let raised = error.downcast_ref::<PyErr>().map(|raised| raised.clone_ref(py));
            return Ok(raised.unwrap_or_else(|| PyRuntimeError::new_err(error.to_string())));
        }
    };
    Ok(PyErr::from_value(py.import("tensorpack_rs._common.errors")?.getattr(class)?.call1((message,))?))
}

/// Given an `errno`, `OSError` picks the subclass itself.
fn os_error(py: Python, path: &Path, error: &std::io::Error) -> PyResult<PyErr> {
    let name = match error.kind() {
        ErrorKind::NotFound => Some("ENOENT"),
        ErrorKind::PermissionDenied => Some("EACCES"),
        ErrorKind::AlreadyExists => Some("EEXIST"),
        ErrorKind::IsADirectory => Some("EISDIR"),
        ErrorKind::NotADirectory => Some("ENOTDIR"),
        ErrorKind::ReadOnlyFilesystem => Some("EROFS"),
        ErrorKind::StorageFull => Some("ENOSPC"),
        ErrorKind::InvalidFilename => Some("ENAMETOOLONG"),
        _ => None,
    };
    // Windows' own codes are no `errno`.
    let errno: i32 = match (error.raw_os_error().filter(|_| cfg!(unix)), name) {
        (Some(errno), _) => errno,
        (None, Some(name)) => py.import("errno")?.getattr(name)?.extract()?,
        (None, None) => return Ok(PyOSError::new_err(format!("{path:?}: {error}"))),
    };
    let reason = py.import("os")?.call_method1("strerror", (errno,))?;
    Ok(PyErr::from_value(py.get_type::<PyOSError>().call1((errno, reason, path.as_os_str()))?))
}
