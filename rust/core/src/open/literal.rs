//! XLA packed literals: arrays end to end, with no header, padding or checksum.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::catalog::{Entry, Stored};
use crate::engine::{self, Plan, Verify};
use crate::io::Source;
use crate::tensor::{DType, check_shape};
use crate::{Context, Kind, Result};

pub struct LiteralReader {
    pub source: Arc<Source>,
    cursor: AtomicU64,
}

impl LiteralReader {
    pub fn new(source: Arc<Source>, cursor: u64) -> Result<Self> {
        source.handle().in_file(source.path())?;
        Ok(Self { source, cursor: AtomicU64::new(cursor) })
    }

    pub fn cursor(&self) -> u64 {
        self.cursor.load(Relaxed)
    }

    pub fn is_exhausted(&self) -> Result<bool> {
        Ok(self.cursor() >= self.source.size()?)
    }

    /// Moves past the next array and describes it. If it is not all there, the cursor stays.
    pub fn advance(&self, dtype: DType, shape: &[u64]) -> Result<Entry> {
        ensure!(dtype.size() > 0, InvalidArgument, "a literal cannot have dtype {dtype}");
        check_shape(shape, dtype).map_err(|error| error.with_kind(Kind::InvalidArgument))?;
        let (len, size) = (shape.iter().product::<u64>() * dtype.size(), self.source.size()?);
        let moved =
            self.cursor.fetch_update(Relaxed, Relaxed, |at| at.checked_add(len).filter(|&end| end <= size));
        let short = |at: u64| {
            err!(
                OutOfRange,
                "{len} bytes are needed at offset {at}, but {} are left",
                size.saturating_sub(at)
            )
        };
        let start = moved.map_err(short).in_file(self.source.path())?;
        let stored = Stored::plain(&self.source, start..start + len, None);
        Ok(Entry::whole(format!("literal at offset {start}"), dtype, shape.into(), stored))
    }

    /// Moves back before an array that could not be read after all, unless another has been since.
    pub fn retreat(&self, literal: &Entry) {
        if let Some(Ok(Stored { range, .. })) = literal.pieces.first().map(|piece| piece.stored(literal)) {
            let _ = self.cursor.compare_exchange(range.end, range.start, Relaxed, Relaxed);
        }
    }

    pub fn fill(&self, literal: &Entry, out: &mut [u8]) -> Result<()> {
        engine::fill(&[Plan::new(literal, None, self.source.path())?], vec![out], Verify::Never)
    }
}
