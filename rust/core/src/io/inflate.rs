//! gzip and zlib streams.

use std::sync::Arc;

use flate2::{Decompress, FlushDecompress, Status};

use super::{CHUNK_BYTES, Handle, Source};
use crate::runtime::interrupt;
use crate::{Cause, Error, Result};

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
/// So much is inflated however well it was compressed.
pub const ALWAYS_INFLATED_BYTES: u64 = 256 << 20;
const MAX_RATIO: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zlib,
}

/// The most that is held in memory at once out of a compressed file of this size.
pub fn inflation_limit(compressed_size: u64) -> u64 {
    compressed_size.saturating_mul(MAX_RATIO).max(ALWAYS_INFLATED_BYTES)
}

impl Compression {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
        }
    }

    /// A source of all the inflated bytes, held in the bounded cache.
    pub fn inflated(self, compressed: &Arc<Source>, always_bytes: u64) -> Arc<Source> {
        let source = compressed.clone();
        Source::derived(compressed.path(), move || {
            let mut inflater = Inflater { always_bytes, ..Inflater::new(source.handle()?, self) };
            let (mut bytes, mut filled) = (Vec::new(), 0);
            loop {
                inflater.allow(filled as u64)?;
                bytes.try_reserve(filled + CHUNK_BYTES as usize - bytes.len())?;
                bytes.resize(filled + CHUNK_BYTES as usize, 0);
                match inflater.read(bytes.get_mut(filled..).unwrap_or_default())? {
                    0 => break,
                    count => filled += count,
                }
            }
            bytes.truncate(filled);
            bytes.shrink_to_fit();
            Ok(bytes)
        })
    }
}

/// Inflates joined members. Unlike `flate2::read`, it hands out every byte before a damaged one.
pub(super) struct Inflater {
    input: Arc<Handle>,
    offset: u64,
    compression: Compression,
    /// Absent between members.
    member: Option<Decompress>,
    /// The compressed bytes from `offset` on, where they had to be read.
    pending: super::Bytes,
    failure: Option<Error>,
    always_bytes: u64,
}

impl Inflater {
    pub fn new(input: Arc<Handle>, compression: Compression) -> Self {
        Self {
            input,
            offset: 0,
            compression,
            member: None,
            pending: Vec::new().into(),
            failure: None,
            always_bytes: ALWAYS_INFLATED_BYTES,
        }
    }

    /// Refuses to have more inflated bytes in memory than the limit.
    pub fn allow(&self, held: u64) -> Result<()> {
        let (size, limit) =
            (self.input.size(), self.input.size().saturating_mul(MAX_RATIO).max(self.always_bytes));
        ensure!(
            held <= limit,
            Unimplemented,
            "{size} compressed bytes inflate past the limit of {limit} held in memory: unpack the file first"
        );
        Ok(())
    }

    /// Inflates some bytes into `out`, which is not empty. None means the end.
    pub fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        loop {
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            interrupt::check()?;
            if self.pending.is_empty() {
                self.pending =
                    self.input.share(self.offset..self.input.size().min(self.offset + CHUNK_BYTES))?;
                if self.pending.is_empty() && self.member.is_none() {
                    return Ok(0);
                }
            }
            let member = self.member.get_or_insert_with(|| match self.compression {
                Compression::Gzip => Decompress::new_gzip(15),
                Compression::Zlib => Decompress::new(true),
            });
            let before = (member.total_in(), member.total_out());
            let status = member.decompress(&self.pending, out, FlushDecompress::None);
            let (used, made) = (member.total_in() - before.0, member.total_out() - before.1);
            self.offset += used;
            self.pending = self.pending.slice(used as usize..usize::MAX);
            let (name, offset) = (self.compression.name(), self.offset);
            match status {
                Ok(Status::StreamEnd) => self.member = None,
                Ok(_) if used + made > 0 => {}
                Ok(_) => {
                    self.failure = Some(
                        err!(DataLoss, "the {name} stream is cut short at byte {offset}")
                            .because(Cause::CutShort),
                    )
                }
                Err(error) => {
                    self.failure =
                        Some(err!(DataLoss, "the {name} stream is damaged before byte {offset}: {error}"));
                }
            }
            if made > 0 {
                return Ok(made as usize);
            }
        }
    }
}
