//! How elements are encoded in files.

pub mod strings;
pub mod values;
