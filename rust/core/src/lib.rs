//! TensorFlow's tensor and record files. This crate knows nothing of Python and is not public API.
//!
//! Each layer uses only those below it:
//!
//! ```text
//! formats  records     one module a format; gather, order, prefetch
//! catalog              the read engine behind every tensor format
//! table    tensor      sorted tables; dtypes, regions, slice copying
//! io       encoding    byte sources, atomic publishing; varints, CRC32C, protobuf wire format
//! runtime              threads, interruption, fork, vector instructions
//! ```

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("only 64-bit little-endian targets are supported");

#[macro_use]
mod error;

pub mod catalog;
pub mod encoding;
pub mod formats;
pub mod io;
pub mod records;
pub mod runtime;
pub mod table;
pub mod tensor;

pub use error::{Context, Error, Result};

/// The messages of `proto/`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/tensorpack.rs"));
}

/// Does the one-time set-up that a `fork` must not catch half done.
pub fn initialize() {
    runtime::fork::install_handlers();
    encoding::crc::of(&[0; 4096]);
}
