//! Where bytes come from and go to. Nothing above this layer reads or writes a file's content itself.

pub mod cache;
mod checksum;
pub mod foreign;
mod handle;
mod inflate;
mod output;
mod source;
mod stream;

pub use checksum::{Checksum, verify_all};
pub use handle::{Bytes, Handle, ReadAt};
pub use inflate::{ALWAYS_INFLATED_BYTES, Compression, GZIP_MAGIC, inflation_limit};
pub use output::{Output, Visitor};
pub use source::{Source, Stamp};
pub use stream::Stream;

/// Bytes handled at a time when they are passed over twice, so that the second pass hits the cache.
pub const CHUNK_BYTES: u64 = 256 << 10;
/// Bytes of a large job that one thread takes at a time.
pub const TASK_BYTES: u64 = 8 << 20;
