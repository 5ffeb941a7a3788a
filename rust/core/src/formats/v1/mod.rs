//! V1 checkpoints: one or more tables. The empty key lists the file's tensors and slices
//! (`SliceFileHeader`), and each slice's key holds these nested fields:
//!
//! ```text
//! 2 { 1 name, 2 slice, 3 TensorProto { the dtype's value field } }
//! ```

mod layout;
mod read;
mod write;

pub use read::{is_header, read, starts_like_header};
pub use write::{check, write};
