//! Where each record of a file starts: found by one scan, and kept in an `index_dir` if wanted.

use std::path::{Path, PathBuf};

use prost::Message;

use super::frame::{self, OVERHEAD};
use crate::encoding::crc;
use crate::io::{Output, Source, Stream, inflation_limit};
use crate::proto::RecordIndex;
use crate::records::RecordFile;
use crate::runtime::interrupt;
use crate::{Error, Kind, Result};

const VERSION: u32 = 1;

pub struct FileIndex {
    /// Where each sound record starts, and last where they end.
    pub offsets: Vec<u64>,
    pub damage: Option<Error>,
}

impl FileIndex {
    /// Hops from header to header. Payloads are verified when they are read.
    pub fn scan(file: &RecordFile, mut stream: Stream) -> Result<Self> {
        let mut offsets = vec![0];
        let most_records = inflation_limit(file.source.size()?) / OVERHEAD;
        let mut hop = |offsets: &mut Vec<u64>| {
            while let Some(len) = frame::next_len(&mut stream)? {
                // Each hop waits for memory, so ask for where a later header is if the sizes hold.
                stream.prefetch((len + OVERHEAD).saturating_mul(8));
                let skipped = stream.skip(len + OVERHEAD)?;
                if skipped < len + OVERHEAD {
                    return Err(frame::cut_short(len + OVERHEAD, skipped));
                }
                if offsets.len().is_multiple_of(1024) {
                    interrupt::check()?;
                    let is_within = offsets.len() as u64 <= most_records;
                    ensure!(
                        is_within,
                        Unimplemented,
                        "it inflates to too many records to index: unpack the file first"
                    );
                }
                offsets.try_reserve(1)?;
                offsets.push(stream.position());
            }
            Ok(())
        };
        let damage = match hop(&mut offsets) {
            Err(error) if error.kind == Kind::DataLoss => Some(error),
            other => other.map(|()| None)?,
        };
        offsets.shrink_to_fit();
        let (record, offset) = (offsets.len() as u64 - 1, offsets.last().copied().unwrap_or(0));
        Ok(Self { offsets, damage: damage.map(|error| frame::blame(error, &file.source, record, offset)) })
    }

    pub fn count(&self) -> u64 {
        self.offsets.len() as u64 - 1
    }

    /// The layout is in `proto/record_index.proto`. An index of a damaged file is never kept.
    pub fn encode(&self, file: &Source) -> Option<Vec<u8>> {
        let stamp = file.stamp().filter(|_| self.damage.is_none())?;
        let (file_size, modified_nanos, offsets) = (stamp.size, stamp.modified_nanos, self.offsets.clone());
        let mut bytes = RecordIndex { version: VERSION, file_size, modified_nanos, offsets }.encode_to_vec();
        bytes.extend(crc::mask(crc::of(&bytes)).to_le_bytes());
        Some(bytes)
    }

    /// Nothing, unless the bytes are a sound index of this version of the file.
    pub fn decode(bytes: &[u8], file: &Source) -> Option<Self> {
        let (message, masked) = bytes.split_last_chunk()?;
        crc::expect(u32::from_le_bytes(*masked), crc::of(message)).ok()?;
        let (RecordIndex { version, file_size, modified_nanos, mut offsets }, stamp) =
            (Message::decode(message).ok()?, file.stamp()?);
        let is_current = (version, file_size, modified_nanos) == (VERSION, stamp.size, stamp.modified_nanos);
        let ascends =
            offsets.first() == Some(&0) && offsets.is_sorted_by(|a, b| b.saturating_sub(*a) >= OVERHEAD);
        offsets.shrink_to_fit();
        (is_current && ascends).then_some(Self { offsets, damage: None })
    }

    pub fn load(folder: &Path, file: &Source) -> Option<Self> {
        let stored = Source::file(&path_in(folder, file.path()), false).ok()?;
        Self::decode(&stored.head(u64::MAX).ok()?, file)
    }

    /// Ranks that store at once all rename the same content into place. A lost index is only
    /// scanned again, so none is synced.
    pub fn store(&self, folder: &Path, file: &Source) -> Result<()> {
        let (Some(bytes), target) = (self.encode(file), path_in(folder, file.path())) else { return Ok(()) };
        let mut output = Output::create(&target, false)?;
        output.write(&bytes)?;
        output.finish()?.publish(&target)
    }
}

/// Named by a hash of the whole path, since `train/0` and `test/0` may share a folder of indexes.
/// The file's own name is left out, so that no glob for records matches an index.
fn path_in(folder: &Path, file: &Path) -> PathBuf {
    folder.join(format!("{:016x}.tpindex", crc_fast::crc64_nvme(file.as_os_str().as_encoded_bytes())))
}
