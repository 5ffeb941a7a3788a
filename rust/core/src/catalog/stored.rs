//! Where a piece's bytes are, and how they encode its elements.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::encoding::varint;
use crate::io::{Bytes, CHUNK_BYTES, Checksum, Source};
use crate::runtime::parallel::{self, chunks};
use crate::tensor::DType;
use crate::{Context, Result};

#[derive(Clone)]
pub struct Stored {
    pub source: Arc<Source>,
    pub range: Range<u64>,
    pub encoding: Encoding,
    /// Covers `range`, and in V1 the rest of the table block, which other pieces may share.
    pub checksum: Option<Arc<Checksum>>,
}

#[derive(Clone)]
pub enum Encoding {
    /// Row-major little-endian elements.
    Plain,
    BigEndian,
    /// One packed run of varints, with places to start decoding at once they have been counted.
    Varints(Arc<OnceBox<Vec<Mark>>>),
    /// A whole `TensorProto`. In a graph, too few values are `padded` with the last one.
    Message {
        padded: bool,
    },
    /// Strings in a graph's plain content: a varint length each, then all their bytes.
    ContentStrings,
    /// A V2 string tensor, whose checksum is not that of its stored bytes.
    BundleStrings {
        masked_crc: u32,
        big_endian: bool,
        /// Where each string lies, kept from the first read of a part for those that follow.
        spans: Arc<OnceBox<Vec<Range<usize>>>>,
    },
    /// A V2 variant tensor, which can be verified but not read.
    BundleVariants {
        masked_crc: u32,
    },
}

/// An element's number, and the offset in the source where its varint starts.
#[derive(Clone, Copy)]
pub struct Mark {
    pub element: u64,
    pub offset: u64,
}

impl Stored {
    /// Plain bytes, with their own checksum if there is one.
    pub fn plain(source: &Arc<Source>, range: Range<u64>, masked_crc: Option<u32>) -> Self {
        let checksum = masked_crc.map(|masked| Arc::new(Checksum::new(range.clone(), masked)));
        Self { source: source.clone(), range, encoding: Encoding::Plain, checksum }
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The checksum, if it has yet to pass.
    pub fn pending(&self) -> Option<&Checksum> {
        self.checksum.as_deref().filter(|checksum| !checksum.has_passed())
    }

    pub fn verify(&self) -> Result<()> {
        self.pending().map_or(Ok(()), |checksum| checksum.verify(&self.source))
    }

    pub fn bytes(&self, verify: bool) -> Result<Bytes> {
        self.source.require(&self.range)?;
        if verify {
            self.verify()?;
        }
        self.source.share(self.range.clone())
    }

    /// Names the file and the tensor in an error.
    #[inline]
    pub fn blame<T>(&self, name: &str, result: Result<T>) -> Result<T> {
        result.in_tensor(name).in_file(self.source.path())
    }

    /// Checks that the bytes are there and can hold `elements`, before memory is set aside for them.
    #[inline]
    pub fn require_room(&self, dtype: DType, elements: u64) -> Result<()> {
        self.source.require(&self.range)?;
        let size = self.size();
        let fits = match self.encoding {
            Encoding::Plain | Encoding::BigEndian => size == elements * dtype.size(),
            // The graph's parser has bounded these.
            Encoding::Message { padded: true } => true,
            _ => size >= elements,
        };
        ensure!(fits, DataLoss, "{size} stored bytes do not make {elements} elements of {dtype}");
        Ok(())
    }

    /// For varints: a mark about every `CHUNK_BYTES`, from the first element to one past the last.
    pub fn marks(&self, elements: u64) -> Result<&[Mark]> {
        let Encoding::Varints(marks) = &self.encoding else { return Ok(&[]) };
        let count = || {
            let handle = self.source.handle()?;
            let counted =
                parallel::map(chunks(self.range.clone(), CHUNK_BYTES), self.size(), |chunk, scratch| {
                    let bytes = handle.read_with(chunk.clone(), scratch)?;
                    let last_end = bytes.iter().rposition(|&byte| byte < 0x80);
                    let last_end = last_end
                        .ok_or_else(|| err!(DataLoss, "malformed values at offset {}", chunk.start))?;
                    Ok((varint::count(bytes) as u64, chunk.start + last_end as u64 + 1))
                })?;
            let mut last = Mark { element: 0, offset: self.range.start };
            let mut marks = vec![last];
            for (count, offset) in counted {
                last = Mark { element: last.element + count, offset };
                marks.push(last);
            }
            let (found, is_complete) = (last.element, last.offset == self.range.end);
            ensure!(found == elements && is_complete, DataLoss, "expected {elements} values, found {found}");
            Ok(Box::new(marks))
        };
        marks.get_or_try_init(count).map(Vec::as_slice)
    }
}
