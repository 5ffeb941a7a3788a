//! Several records, as columns that NumPy can take over without a copy.

use std::collections::TryReserveError;

use smallvec::SmallVec;

use super::strings::Strings;
use crate::Result;
use crate::memory::Buffer;

/// The memory that a Python string or array object takes, on top of its data.
pub const OBJECT_BYTES: usize = 64;
/// The guessed length of a string, for reserving memory before the strings are known.
const GUESSED_STRING_BYTES: usize = 16;

pub struct Batch {
    pub len: usize,
    pub columns: Vec<Column>,
}

pub struct Column {
    pub values: Values,
    /// For each ragged level, outermost first: where each row starts in the next, and where the last ends.
    pub offsets: SmallVec<[Vec<i64>; 1]>,
}

pub enum Values {
    /// The raw bytes of elements of any dtype, end to end. `count` and `truncate` count bytes here.
    Plain(Buffer),
    Int64(Vec<i64>),
    Float32(Vec<f32>),
    Bytes(Strings),
    /// Arrays that may differ in shape.
    Arrays(Vec<ShapedArray>),
}

pub struct ShapedArray {
    pub bytes: Vec<u8>,
    pub dims: Vec<u64>,
}

impl Column {
    /// The number of innermost rows, in a batch of `records` records.
    pub fn rows(&self, records: usize) -> usize {
        self.offsets.last().and_then(|offsets| offsets.last()).map_or(records, |&end| end as usize)
    }
}

impl Values {
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::Plain(buffer) => buffer.bytes.len(),
            Self::Int64(values) => values.len(),
            Self::Float32(values) => values.len(),
            Self::Bytes(values) => values.count(),
            Self::Arrays(arrays) => arrays.len(),
        }
    }

    /// Estimates the memory that the values from index `first` on take as Python objects.
    pub fn bytes_from(&self, first: usize) -> usize {
        let count = self.count() - first;
        match self {
            Self::Plain(_) => count,
            Self::Int64(_) => count * size_of::<i64>(),
            Self::Float32(_) => count * size_of::<f32>(),
            Self::Bytes(values) => {
                (first..values.count()).map(|at| values.get(at).len() + OBJECT_BYTES).sum()
            }
            Self::Arrays(arrays) => {
                arrays[first..].iter().map(|array| array.bytes.len() + OBJECT_BYTES).sum()
            }
        }
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        match self {
            Self::Plain(buffer) => buffer.bytes.truncate(len),
            Self::Int64(values) => values.truncate(len),
            Self::Float32(values) => values.truncate(len),
            Self::Bytes(values) => values.truncate(len),
            Self::Arrays(arrays) => arrays.truncate(len),
        }
    }

    /// Tries to reserve room for `more` values. A failure is ignored: appending them reports it.
    pub fn reserve(&mut self, more: usize) {
        let _ = match self {
            Self::Plain(buffer) => buffer.bytes.try_reserve_exact(more),
            Self::Int64(values) => values.try_reserve_exact(more),
            Self::Float32(values) => values.try_reserve_exact(more),
            Self::Bytes(values) => values.reserve(more, more.saturating_mul(GUESSED_STRING_BYTES)),
            Self::Arrays(arrays) => arrays.try_reserve_exact(more),
        };
    }

    /// Appends copies of `more`, which must be of the same kind, and not `Arrays`.
    #[inline]
    pub fn extend(&mut self, more: &Self) -> Result<(), TryReserveError> {
        match (self, more) {
            (Self::Plain(buffer), Self::Plain(more)) => try_extend(&mut buffer.bytes, &more.bytes),
            (Self::Int64(values), Self::Int64(more)) => try_extend(values, more),
            (Self::Float32(values), Self::Float32(more)) => try_extend(values, more),
            (Self::Bytes(values), Self::Bytes(more)) => values.extend(more),
            _ => unreachable!("values of two kinds cannot be joined"),
        }
    }

    /// Like `extend`, but arrays are moved.
    fn append(&mut self, more: Self) -> Result<(), TryReserveError> {
        match (self, more) {
            (Self::Arrays(arrays), Self::Arrays(more)) => {
                arrays.try_reserve(more.len())?;
                arrays.extend(more);
                Ok(())
            }
            (values, more) => values.extend(&more),
        }
    }
}

#[inline]
fn try_extend<T: Clone>(values: &mut Vec<T>, more: &[T]) -> Result<(), TryReserveError> {
    values.try_reserve(more.len())?;
    match more {
        // Most defaults are one value, which is not worth a call of `memcpy`.
        [only] => values.push(only.clone()),
        _ => values.extend_from_slice(more),
    }
    Ok(())
}

impl Batch {
    /// Makes a batch with no ragged columns.
    pub fn flat(len: usize, columns: impl IntoIterator<Item = Values>) -> Self {
        Self {
            len,
            columns: columns.into_iter().map(|values| Column { values, offsets: SmallVec::new() }).collect(),
        }
    }

    /// About how much memory its values take.
    pub fn bytes(&self) -> u64 {
        self.columns.iter().map(|column| column.values.bytes_from(0) as u64).sum()
    }

    /// Appends a batch that has the same columns. `final_len` is the number of records after the last append.
    pub fn append(&mut self, more: Self, final_len: usize) -> Result<()> {
        if self.len == 0 {
            *self = more;
            // Reserve the final size of the columns that are not ragged, so that they are allocated only
            // once.
            for column in self.columns.iter_mut().filter(|column| column.offsets.is_empty()) {
                column.values.reserve(column.values.count() / self.len.max(1) * (final_len - self.len));
            }
            return Ok(());
        }
        self.len += more.len;
        for (column, more) in self.columns.iter_mut().zip(more.columns) {
            column.values.append(more.values)?;
            for (offsets, more) in column.offsets.iter_mut().zip(more.offsets) {
                let base = offsets[offsets.len() - 1];
                offsets.try_reserve(more.len())?;
                offsets.extend(more[1..].iter().map(|offset| base + offset));
            }
        }
        Ok(())
    }
}
