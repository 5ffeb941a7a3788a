//! The trait that each kind of records implements: where each record is, and how it is decoded.

use std::ops::Range;
use std::sync::Arc;

use super::batch::Batch;
use super::counts::Counts;
use super::file::RecordFile;
use super::steps::Sample;
use super::tfrecord::Backlog;
use crate::io::Stream;
use crate::io::fetch::Fetched;
use crate::{Error, Result};

/// Reading in order returns batches of about this size at most. Those of very many columns may have more bytes.
pub(super) const STREAM_RECORDS: usize = 1024;
pub(super) const STREAM_BYTES: u64 = 1 << 20;

pub trait Records: Send + Sync {
    fn files(&self) -> &[Arc<RecordFile>];

    /// Rejects options that contradict the files, as far as that is cheap to check.
    fn check_options(&self) -> Result<()> {
        Ok(())
    }

    /// The number of records in each file. The first call may have to scan the files.
    fn counts(&self) -> Result<&Counts>;

    /// About how many plain bytes each file has.
    fn plain_sizes(&self) -> Result<Vec<u64>>;

    /// Whether these records are in the same order as in their files.
    fn ascends(&self) -> bool {
        true
    }

    /// Whether each record is a `Sample`, which needs only a few pieces of a stored record.
    fn has_samples(&self) -> bool {
        false
    }

    /// Whether a batch may be far larger than its records, and take far longer to decode than to fetch.
    fn expands(&self) -> bool {
        false
    }

    /// Finds where these records are stored. It does no I/O once they are counted.
    fn locate(&self, indices: &[u64]) -> Result<Vec<Located<'_>>>;

    /// An empty batch, to which `decode` will add `len` records.
    fn start_batch(&self, len: usize) -> Result<Batch>;

    /// Verifies and decodes the fetched records, and appends them to `batch`, whose final length is `len`.
    fn decode(&self, located: &[Located], fetched: &Fetched, batch: &mut Batch, len: usize) -> Result<()>;

    /// Whether these are all the records of the files, in order. Only then is `read_next` called.
    fn is_whole_files(&self) -> bool {
        false
    }

    /// Reads the next items of a file that is being read in order.
    fn read_next(
        &self,
        _file: usize,
        _progress: &mut Progress,
        _salvage: bool,
    ) -> Result<Vec<Result<StreamItem>>> {
        Err(err!(Unimplemented, "only whole files can be read without an index"))
    }
}

pub struct Located<'a> {
    pub file: &'a RecordFile,
    /// Its number in that file.
    pub record: u64,
    /// Within the file's plain bytes.
    pub range: Range<u64>,
    /// The masked CRC that its payload must have. Set if the index was made from a copy of the file at
    /// another path.
    pub indexed_crc: Option<u32>,
    /// Whether its payload's checksum is to be verified. The sources of a mix may differ in this.
    pub verify: bool,
    /// Set if only some pieces of the record are wanted. Those pieces are then fetched in order, instead of
    /// `range`.
    pub sample: Option<Box<Sample<'a>>>,
}

impl Located<'_> {
    /// How many bytes are fetched for it.
    #[inline]
    pub fn size(&self) -> u64 {
        match &self.sample {
            Some(sample) => sample.ranges().map(|range| range.end - range.start).sum(),
            None => self.range.end - self.range.start,
        }
    }

    /// `<file>:<record number in it>`, and for a sample `:<step>`.
    pub fn key(&self) -> String {
        let step = self.sample.as_ref().map(|sample| format!(":{}", sample.step));
        format!("{}:{}{}", self.file.label, self.record, step.unwrap_or_default())
    }
}

/// One result of reading in order.
pub enum StreamItem {
    Records(Batch),
    /// Damage that was skipped while salvaging.
    Skipped(Error),
}

/// The state of reading one file in order.
pub struct Progress {
    pub(super) stream: Stream,
    pub(super) record: u64,
    /// The size of the candidate records that salvaging has found damaged. See `tfrecord::salvage`.
    pub(super) wasted: u64,
    pub(super) has_ended: bool,
    /// The TFRecords before this one are not decoded.
    pub(super) first_wanted: u64,
    pub(super) backlog: Backlog,
}
