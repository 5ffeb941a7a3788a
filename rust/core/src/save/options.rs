//! How a tensor file is to be written.

use crate::formats::Format;

#[derive(Clone, Copy)]
pub struct WriteOptions {
    pub format: Format,
    /// (i, n), for one of n writers of a checkpoint.
    pub shard: Option<(u32, u32)>,
    pub durable: bool,
    pub tf_exact: bool,
}
