//! Shapes, and boxes within them.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::DType;
use crate::{Result, proto};

/// NumPy's limit.
pub const MAX_RANK: usize = 64;

pub type Dims = SmallVec<[u64; 4]>;

/// After this check, no product of the dimensions and the element size can overflow.
#[inline]
pub fn check_shape(shape: &[u64], dtype: DType) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, Unimplemented, "rank {} is over the limit of {MAX_RANK}", shape.len());
    let element = if dtype.size() == 0 { 8 } else { dtype.size() };
    let bytes = shape.iter().try_fold(element, |bytes, &dim| bytes.checked_mul(dim.max(1)));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= i64::MAX as u64),
        DataLoss,
        "shape {shape:?} is impossibly large"
    );
    Ok(())
}

pub fn shape_from_proto(shape: Option<&proto::Shape>, dtype: DType) -> Result<Dims> {
    let Some(shape) = shape else { return Ok(Dims::new()) };
    let is_known = !shape.unknown_rank && shape.dims.iter().all(|dim| dim.size >= 0);
    ensure!(is_known, DataLoss, "the shape has unknown dimensions");
    let dims: Dims = shape.dims.iter().map(|dim| dim.size as u64).collect();
    check_shape(&dims, dtype).map(|()| dims)
}

pub fn shape_to_proto(shape: &[u64]) -> proto::Shape {
    let dims = shape.iter().map(|&size| proto::shape::Dim { size: size as i64 }).collect();
    proto::Shape { dims, unknown_rank: false }
}

/// A box: one range of indices a dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region(pub SmallVec<[Range<u64>; 2]>);

impl Region {
    pub fn whole(shape: &[u64]) -> Self {
        Self(shape.iter().map(|&dim| 0..dim).collect())
    }

    pub fn lens(&self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        self.0.iter().map(|range| range.end - range.start)
    }

    pub fn elements(&self) -> u64 {
        self.lens().product()
    }

    pub fn is_within(&self, shape: &[u64]) -> bool {
        self.0.len() == shape.len()
            && self.0.iter().zip(shape).all(|(at, &dim)| at.start <= at.end && at.end <= dim)
    }

    pub fn is_whole(&self, shape: &[u64]) -> bool {
        self.lens().eq(shape.iter().copied())
    }

    #[inline]
    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(a, b)| a.start.max(b.start) < a.end.min(b.end))
    }

    /// Two halves that follow each other in row-major order. A single element has none.
    pub fn halves(&self) -> Option<[Self; 2]> {
        let (axis, range) = self.0.iter().enumerate().find(|(_, range)| range.end - range.start > 1)?;
        let (mut first, mut second) = (self.clone(), self.clone());
        first.0.get_mut(axis)?.end = range.start.midpoint(range.end);
        second.0.get_mut(axis)?.start = range.start.midpoint(range.end);
        Some([first, second])
    }
}

/// As a NumPy index: `[0:4, 2:6]`.
impl fmt::Display for Region {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let ranges: Vec<_> = self.0.iter().map(|range| format!("{}:{}", range.start, range.end)).collect();
        write!(formatter, "[{}]", ranges.join(", "))
    }
}
