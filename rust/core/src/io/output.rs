//! Appends to a staged file: small writes through a buffer, large ones from several threads.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::encoding::crc;
use crate::runtime::{interrupt, parallel};
use crate::store::publish::Staged;
use crate::store::sys;
use crate::{Error, Result};

/// Writes end on multiples of this in the file where they can. The page cache then makes large
/// folios, which saves a quarter of the time, and is also quicker to map for whoever reads next.
const BLOCK_BYTES: u64 = 2 << 20;

/// Receives bytes that its caller only has for the length of the call.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub struct Output {
    file: File,
    staged: Staged,
    /// Named in errors, since the temporary name means nothing to the user.
    target: PathBuf,
    durable: bool,
    buffer: Vec<u8>,
    flushed: u64,
    reserved: u64,
}

impl Output {
    pub fn create(target: &Path, durable: bool) -> Result<Self> {
        let (staged, file) = Staged::create(target)?;
        Ok(Self {
            file,
            staged,
            target: target.to_owned(),
            durable,
            buffer: Vec::new(),
            flushed: 0,
            reserved: 0,
        })
    }

    pub fn position(&self) -> u64 {
        self.flushed + self.buffer.len() as u64
    }

    /// Says that at least `len` more bytes will come.
    pub fn reserve(&mut self, len: u64) {
        let (start, end) = (self.reserved.max(self.flushed), self.position().saturating_add(len));
        if end >= start + BLOCK_BYTES {
            sys::preallocate(&self.file, start..end);
            self.reserved = end;
        }
    }

    /// Cuts the next `len` bytes where the file's blocks end.
    pub fn blocks(&self, len: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let used = self.position() % BLOCK_BYTES;
        let blocks = parallel::chunks(0..if len > 0 { used + len } else { 0 }, BLOCK_BYTES);
        blocks.map(move |block| block.start.saturating_sub(used)..block.end - used)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for range in self.blocks(bytes.len() as u64) {
            self.buffer
                .extend_from_slice(bytes.get(range.start as usize..range.end as usize).unwrap_or_default());
            if self.position().is_multiple_of(BLOCK_BYTES) {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Writes zeros up to a multiple of `ALIGNMENT`.
    pub fn pad<const ALIGNMENT: usize>(&mut self) -> Result<()> {
        let position = self.position() as usize;
        self.write([0; ALIGNMENT].get(..position.next_multiple_of(ALIGNMENT) - position).unwrap_or_default())
    }

    /// Appends parts of known sizes, which `produce` makes in any order. Returns their joint CRC.
    pub fn write_parts<P: Send>(
        &mut self,
        parts: Vec<(P, u64)>,
        produce: impl Fn(P, &mut Vec<u8>, Visitor) -> Result<()> + Sync,
    ) -> Result<u32> {
        let total: u64 = parts.iter().map(|(_, len)| len).sum();
        if total < BLOCK_BYTES / 8 {
            let mut crc = 0;
            for (part, len) in parts {
                produce(part, &mut Vec::new(), &mut |bytes| {
                    crc = crc::extend(crc, bytes);
                    require_len(bytes, len).and_then(|()| self.write(bytes))
                })?;
            }
            return Ok(crc);
        }

        self.reserve(total);
        self.flush()?;
        let placed = parts.into_iter().scan(self.flushed, |offset, (part, len)| {
            *offset += len;
            Some((part, *offset - len..*offset))
        });
        let crcs = parallel::map(placed, total, |(part, range), scratch| {
            let (mut crc, len) = (0, range.end - range.start);
            produce(part, scratch, &mut |bytes| {
                require_len(bytes, len)?;
                crc = crc::of(bytes);
                self.write_at(bytes, range.clone())
            })?;
            Ok((crc, len))
        })?;
        self.flushed += total;
        Ok(crcs.into_iter().fold(0, |so_far, (crc, len)| crc::combine(so_far, crc, len)))
    }

    /// Completes the file, which is then ready to be published.
    pub fn finish(mut self) -> Result<Staged> {
        self.flush()?;
        if self.durable {
            self.file.sync_data().map_err(|error| Error::io(&self.target, error))?;
        }
        Ok(self.staged)
    }

    fn flush(&mut self) -> Result<()> {
        let target = self.target.display();
        ensure!(
            !self.staged.is_inherited(),
            InvalidArgument,
            "{target}: a writer cannot be used after a fork"
        );
        interrupt::check()?;
        self.write_at(&self.buffer, self.flushed..self.position())?;
        self.flushed = self.position();
        self.buffer.clear();
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], range: Range<u64>) -> Result<()> {
        sys::write_at(&self.file, bytes, range.start).map_err(|error| Error::io(&self.target, error))?;
        if self.durable && bytes.len() as u64 >= BLOCK_BYTES / 8 {
            sys::start_writeback(&self.file, range);
        }
        Ok(())
    }
}

fn require_len(bytes: &[u8], len: u64) -> Result<()> {
    ensure!(bytes.len() as u64 == len, InvalidArgument, "the data changed while it was being written");
    Ok(())
}
