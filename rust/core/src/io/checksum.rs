//! A stored CRC32C over a range of a source, verified at most once.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{CHUNK_BYTES, Handle, Source, TASK_BYTES};
use crate::Result;
use crate::encoding::crc;
use crate::runtime::parallel::{self, chunks};

pub struct Checksum {
    pub range: Range<u64>,
    masked: u32,
    passed: AtomicBool,
}

impl Checksum {
    pub fn new(range: Range<u64>, masked: u32) -> Self {
        Self { range, masked, passed: AtomicBool::new(false) }
    }

    pub fn has_passed(&self) -> bool {
        self.passed.load(Relaxed)
    }

    /// Compares with the CRC that the caller found over `range`.
    #[inline]
    pub fn settle(&self, found: u32) -> Result<()> {
        crc::expect(self.masked, found)
            .map_err(|error| error.at(format!("bytes {:?}", self.range)).at_offset(self.range.start))?;
        self.passed.store(true, Relaxed);
        Ok(())
    }

    pub fn verify(&self, source: &Source) -> Result<()> {
        if self.has_passed() {
            return Ok(());
        }
        verify_all(&[(source, self)])?.pop().unwrap_or(Ok(()))
    }
}

impl Handle {
    /// Continues the CRC `running` over `range`.
    pub fn extend_crc(&self, running: u32, range: Range<u64>, scratch: &mut Vec<u8>) -> Result<u32> {
        chunks(range, CHUNK_BYTES)
            .try_fold(running, |running, chunk| Ok(crc::extend(running, self.read_with(chunk, scratch)?)))
    }
}

/// The verdict on each checksum, found on all cores. The outer error is an interruption.
pub fn verify_all(checksums: &[(&Source, &Checksum)]) -> Result<Vec<Result<()>>> {
    let mut verdicts: Vec<Result<u32>> = Vec::with_capacity(checksums.len());
    let (mut tasks, mut bytes) = (Vec::new(), 0u64);
    for (position, (source, checksum)) in checksums.iter().enumerate() {
        let present = source.require(&checksum.range);
        if present.is_ok() {
            bytes = bytes.saturating_add(checksum.range.end - checksum.range.start);
            tasks.extend(chunks(checksum.range.clone(), TASK_BYTES).map(|range| (position, *source, range)));
        }
        verdicts.push(present.map(|()| 0));
    }
    let parts = parallel::map(tasks, bytes, |(position, source, range), scratch| {
        let len = range.end - range.start;
        Ok((position, len, source.handle().and_then(|handle| handle.extend_crc(0, range, scratch))))
    })?;
    for (position, len, part) in parts {
        if let Some(verdict) = verdicts.get_mut(position)
            && let Ok(so_far) = *verdict
        {
            *verdict = part.map(|part| crc::combine(so_far, part, len));
        }
    }
    Ok(verdicts.into_iter().zip(checksums).map(|(found, (_, checksum))| checksum.settle(found?)).collect())
}
