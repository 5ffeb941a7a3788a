//! TFRecord files: records end to end, with no file header, footer or index. Each is
//!
//! ```text
//! u64 length | masked CRC32C of the length | payload | masked CRC32C of the payload
//! ```

mod frame;
mod index;
mod reader;
mod salvage;
mod writer;

pub use frame::{detect, starts_like_records};
pub use reader::TfRecords;
pub use writer::TfRecordWriter;
