//! What V1 and V2 checkpoints share: stored slices, their table keys, and versions.

use std::ops::Range;

use crate::encoding::ordered_code;
use crate::proto::slice::Extent;
use crate::tensor::Region;
use crate::{Result, proto};

/// Our version, both as the producer of a checkpoint and as its consumer.
const VERSION: i32 = 1;
/// The length of an extent that spans its dimension.
const FULL_EXTENT: i64 = -1;

pub fn versions() -> proto::Versions {
    proto::Versions { producer: VERSION, ..Default::default() }
}

/// The oldest files have no versions at all.
pub fn check_versions(versions: Option<&proto::Versions>) -> Result<()> {
    let Some(proto::Versions { min_consumer, bad_consumers, .. }) = versions else { return Ok(()) };
    let is_readable = *min_consumer <= VERSION && !bad_consumers.contains(&VERSION);
    ensure!(is_readable, Unimplemented, "the checkpoint needs a reader newer than version {VERSION}");
    Ok(())
}

/// A dimension that the region spans becomes a full extent, which has no fields.
pub fn to_proto(region: &Region, shape: &[u64]) -> proto::Slice {
    let mut extents = Vec::with_capacity(shape.len());
    for (range, &dim) in region.0.iter().zip(shape) {
        let len = range.end - range.start;
        if len == dim {
            extents.push(Extent::default());
        } else {
            extents.push(Extent { start: range.start as i64, length: Some(len as i64) });
        }
    }
    proto::Slice { extents }
}

pub fn to_region(slice: &proto::Slice, shape: &[u64]) -> Result<Region> {
    let outside = || err!(DataLoss, "a stored slice does not lie within the shape {shape:?}");
    if slice.extents.len() != shape.len() {
        return Err(outside());
    }
    let mut region = Region::whole(shape);
    for (range, extent) in region.0.iter_mut().zip(&slice.extents) {
        *range = to_range(extent, range.end).ok_or_else(outside)?;
    }
    if !region.is_within(shape) {
        return Err(outside());
    }
    Ok(region)
}

/// The indices of an extent in a dimension of size `dim`, unless it has a negative start or length.
fn to_range(extent: &Extent, dim: u64) -> Option<Range<u64>> {
    let length = extent.length.unwrap_or(FULL_EXTENT);
    if extent.start == 0 && length == FULL_EXTENT {
        return Some(0..dim);
    }
    let start = u64::try_from(extent.start).ok()?;
    let length = u64::try_from(length).ok()?;
    Some(start..start + length)
}

/// A slice's key in the table: zero, the name, the rank, then each extent's start and length.
pub fn key(name: &[u8], slice: &proto::Slice) -> Vec<u8> {
    let mut key = Vec::with_capacity(name.len() + 16);
    ordered_code::put_unsigned(&mut key, 0);
    ordered_code::put_string(&mut key, name);
    ordered_code::put_unsigned(&mut key, slice.extents.len() as u64);
    for extent in &slice.extents {
        ordered_code::put_signed(&mut key, extent.start);
        ordered_code::put_signed(&mut key, extent.length.unwrap_or(FULL_EXTENT));
    }
    key
}
