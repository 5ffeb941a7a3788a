//! V1 checkpoints: one or more tables. The empty key lists the file's tensors and slices
//! (`SliceFileHeader`), and each slice's key holds these nested fields:
//!
//! ```text
//! 2 { 1 name, 2 slice, 3 TensorProto { the dtype's value field } }
//! ```

mod read;
mod write;

pub use read::{is_header, read};
pub use write::{check, write};

const SAVED_SLICE: u64 = 2;
const SLICE_VALUES: u64 = 3;
