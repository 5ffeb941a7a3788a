//! A record file is an index: record number → byte range. One gather and one loader serve them all.

mod batch;
mod cursor;
#[deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
pub mod example;
mod files;
mod fixed;
#[deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
pub mod tfrecord;

pub use batch::{Batch, Column, Values};
pub use cursor::{Cursor, Step};
pub use files::{Counts, Detector, RecordFile, expand};
pub use fixed::{FixedLayout, FixedRecords};

use crate::Result;
use crate::io::Stream;

pub trait Records: Send + Sync {
    fn files(&self) -> &[RecordFile];

    /// The first call may have to scan the files.
    fn counts(&self) -> Result<&Counts>;

    /// These records, in this order.
    fn gather(&self, indices: &[u64]) -> Result<Batch>;

    /// What comes next in a file that is being read in order.
    fn read_on(&self, file: &RecordFile, place: &mut Place, salvage: bool) -> Result<Vec<Result<Step>>>;

    /// `<file>:<record number in it>`
    fn key(&self, index: u64) -> Result<String> {
        let (file, record) = self.counts()?.locate(index)?;
        Ok(format!("{}:{record}", self.files().get(file).map_or("", |file| &file.label)))
    }
}

/// How far the reading of one file has come.
pub struct Place {
    stream: Stream,
    record: u64,
    /// Bytes that salvaging has checksummed for nothing.
    wasted: u64,
    has_ended: bool,
}

/// Reading in order hands out at most about this much at a time.
const STREAM_RECORDS: usize = 1024;
const STREAM_BYTES: u64 = 1 << 20;
