//! An open byte source, and shared views of its bytes.

use std::borrow::Cow;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::{Deref, Range};
use std::path::PathBuf;
use std::sync::Arc;

use memmap2::Mmap;

use crate::memory::zeroed;
use crate::store::sys;
use crate::{Cause, Error, Result};

/// Bytes that can be read at any offset. Every range is checked before it sizes an allocation.
pub trait ReadAt {
    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>>;

    fn read_array<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        let bytes = self.read(offset..offset.saturating_add(N as u64))?;
        bytes.first_chunk().copied().ok_or_else(|| err!(DataLoss, "short read at offset {offset}"))
    }
}

impl ReadAt for [u8] {
    #[inline]
    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        slice(self, range).map(Cow::Borrowed)
    }
}

pub enum Handle {
    Mapped(Mmap),
    Memory(Vec<u8>),
    Positional { file: File, len: u64, path: PathBuf },
}

impl Handle {
    /// All the bytes, unless they have to be read.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Mapped(map) => Some(map),
            Self::Memory(bytes) => Some(bytes),
            Self::Positional { .. } => None,
        }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        match self {
            Self::Positional { len, .. } => *len,
            _ => self.as_slice().map_or(0, |bytes| bytes.len() as u64),
        }
    }

    #[inline]
    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = offset..offset.saturating_add(out.len() as u64);
        match self {
            Self::Positional { file, len, path } => {
                check_range(&range, *len)?;
                sys::read_at(file, out, offset).map_err(|error| match error.kind() {
                    ErrorKind::UnexpectedEof => {
                        err!(DataLoss, "the file has shrunk since it was opened").because(Cause::Changed)
                    }
                    _ => Error::io(path, error),
                })
            }
            _ => slice(self.as_slice().unwrap_or_default(), range).map(|bytes| out.copy_from_slice(bytes)),
        }
    }

    /// The bytes of `range`, in place if possible and otherwise in `scratch`.
    #[inline]
    pub fn read_with<'a>(&'a self, range: Range<u64>, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Some(bytes) = self.as_slice() {
            return slice(bytes, range);
        }
        let len = check_range(&range, self.size())?;
        if scratch.len() < len {
            *scratch = zeroed(len)?;
        }
        let out = scratch.get_mut(..len).unwrap_or_default();
        self.read_into(range.start, out)?;
        Ok(out)
    }

    /// The bytes of `range`, which keep what they need alive.
    #[inline]
    pub fn share(self: &Arc<Self>, range: Range<u64>) -> Result<Bytes> {
        if self.as_slice().is_none() {
            return Ok(self.read(range)?.into_owned().into());
        }
        check_range(&range, self.size())?;
        Ok(Bytes { owner: self.clone(), range: range.start as usize..range.end as usize })
    }
}

impl ReadAt for Handle {
    #[inline]
    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        if let Some(bytes) = self.as_slice() {
            return bytes.read(range);
        }
        let mut bytes = Vec::new();
        self.read_with(range, &mut bytes)?;
        Ok(bytes.into())
    }
}

/// A run of bytes in a mapping or in memory.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<Handle>,
    range: Range<usize>,
}

impl Bytes {
    /// A part of these bytes, cut to their end.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let place = |offset: usize| self.range.start.saturating_add(offset).min(self.range.end);
        Self { owner: self.owner.clone(), range: place(range.start)..place(range.end) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.owner.as_slice().and_then(|bytes| bytes.get(self.range.clone())).unwrap_or_default()
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(Handle::Memory(bytes)) }
    }
}

#[inline]
fn slice(bytes: &[u8], range: Range<u64>) -> Result<&[u8]> {
    bytes.get(range.start as usize..range.end as usize).ok_or_else(|| past_end(&range, bytes.len() as u64))
}

#[inline]
pub(super) fn check_range(range: &Range<u64>, len: u64) -> Result<usize> {
    let fits = range.start <= range.end && range.end <= len;
    if fits { Ok((range.end - range.start) as usize) } else { Err(past_end(range, len)) }
}

#[cold]
fn past_end(range: &Range<u64>, len: u64) -> Error {
    err!(DataLoss, "cut short: bytes {range:?} are needed, but there are only {len}").because(Cause::CutShort)
}
