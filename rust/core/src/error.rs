//! The one error type. Messages read `<file>: <tensor or record>: <what is wrong>`.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    DataLoss(String),
    #[error("{0}")]
    Format(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    InvalidArgument(String),
    #[error("{0}")]
    OutOfRange(String),
    #[error("{0}")]
    Unimplemented(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: Arc<std::io::Error> },
    /// The work is no longer wanted.
    #[error("cancelled")]
    Cancelled,
    /// Raised by the caller's own code (a signal handler, a data callback) and handed back untouched.
    #[error("{0}")]
    External(Arc<dyn std::error::Error + Send + Sync>),
}

#[macro_export]
macro_rules! err {
    ($kind:ident, $($message:tt)*) => { $crate::Error::$kind(format!($($message)*)) };
}

#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err($crate::err!($kind, $($message)*).into());
        }
    };
}

impl Error {
    pub fn io(path: &Path, source: impl Into<std::io::Error>) -> Self {
        Self::Io { path: path.to_owned(), source: Arc::new(source.into()) }
    }

    /// Whether this tells of a file's content, rather than of the machine or the caller.
    pub fn is_about_content(&self) -> bool {
        matches!(self, Self::DataLoss(_) | Self::Format(_) | Self::Unimplemented(_))
    }

    /// Puts `place` in front of the message.
    #[cold]
    pub fn at(mut self, place: impl Display) -> Self {
        match &mut self {
            Self::DataLoss(message)
            | Self::Format(message)
            | Self::NotFound(message)
            | Self::InvalidArgument(message)
            | Self::OutOfRange(message)
            | Self::Unimplemented(message)
            | Self::OutOfMemory(message) => *message = format!("{place}: {message}"),
            Self::Io { .. } | Self::Cancelled | Self::External(_) => {}
        }
        self
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Self {
        Self::DataLoss(error.to_string())
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(error: std::collections::TryReserveError) -> Self {
        Self::OutOfMemory(error.to_string())
    }
}

/// Adds the place of a failure on its way up.
pub trait Context<T>: Sized {
    fn at<P: Display>(self, place: impl FnOnce() -> P) -> Result<T>;

    fn in_file(self, path: &Path) -> Result<T> {
        self.at(|| path.display())
    }

    fn in_tensor(self, name: &str) -> Result<T> {
        self.at(|| format!("tensor {name:?}"))
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline]
    fn at<P: Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| error.into().at(place()))
    }
}
