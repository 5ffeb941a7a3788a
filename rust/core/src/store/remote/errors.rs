//! Turns a client's failure into the matching I/O error, in words that hold no secret.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};
use std::path::Path;

use http::StatusCode;
use object_store::client::{HttpError, HttpErrorKind};

use super::settings::Settings;
use super::transport::Refusal;
use crate::Error;

/// The outer errors of a chain name whole URLs, so only the innermost is quoted.
pub fn translate(error: &(dyn StdError + 'static), path: &Path, settings: &Settings) -> Error {
    let mut kind = ErrorKind::Other;
    let mut reason = String::new();
    for link in std::iter::successors(Some(error), |&link| link.source()) {
        reason = link.to_string();
        kind = kind_of(link).unwrap_or(kind);
    }
    if kind == ErrorKind::TimedOut {
        reason = "the server stopped answering".to_owned();
    }
    Error::io(path, io::Error::new(kind, settings.redact(reason)))
}

pub fn refused(status: StatusCode, path: &Path) -> Error {
    Error::io(path, io::Error::new(kind_of_status(status), Refusal { status, code: None }))
}

fn kind_of(link: &(dyn StdError + 'static)) -> Option<ErrorKind> {
    if let Some(refusal) = link.downcast_ref::<Refusal>() {
        let is_about_identity = matches!(refusal.code.as_deref(), Some("ExpiredToken" | "InvalidToken"));
        return Some(if is_about_identity {
            ErrorKind::PermissionDenied
        } else {
            kind_of_status(refusal.status)
        });
    }
    if let Some(error) = link.downcast_ref::<io::Error>() {
        return (error.kind() == ErrorKind::ConnectionRefused).then_some(error.kind());
    }
    if let Some(error) = link.downcast_ref::<HttpError>() {
        return match error.kind() {
            HttpErrorKind::Timeout => Some(ErrorKind::TimedOut),
            HttpErrorKind::Connect => Some(ErrorKind::ConnectionAborted),
            HttpErrorKind::Request | HttpErrorKind::Interrupted | HttpErrorKind::Decode => {
                Some(ErrorKind::ConnectionReset)
            }
            _ => None,
        };
    }
    match link.downcast_ref::<object_store::Error>()? {
        object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. } => {
            Some(ErrorKind::AlreadyExists)
        }
        object_store::Error::NotFound { .. } => Some(ErrorKind::NotFound),
        _ => None,
    }
}

fn kind_of_status(status: StatusCode) -> ErrorKind {
    match status.as_u16() {
        401 | 403 => ErrorKind::PermissionDenied,
        404 | 410 => ErrorKind::NotFound,
        _ => ErrorKind::Other,
    }
}
