//! What V1 and V2 checkpoints share: stored slices, their table keys, and versions.

use crate::encoding::ordered_code;
use crate::proto::slice::Extent;
use crate::tensor::Region;
use crate::{Result, proto};

/// The version that we write, and read as.
const VERSION: i32 = 1;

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
    let extent = |(range, &dim): (&std::ops::Range<u64>, &u64)| match range.end - range.start {
        len if len == dim => Extent::default(),
        len => Extent { start: range.start as i64, length: Some(len as i64) },
    };
    proto::Slice { extents: region.0.iter().zip(shape).map(extent).collect() }
}

pub fn to_region(slice: &proto::Slice, shape: &[u64]) -> Result<Region> {
    let range = |(extent, &dim): (&Extent, &u64)| match (extent.start, extent.length) {
        (0, None | Some(-1)) => Some(0..dim),
        (start @ 0.., Some(len @ 0..)) => Some(start as u64..start as u64 + len as u64),
        _ => None,
    };
    let region = slice.extents.iter().zip(shape).map(range).collect::<Option<_>>().map(Region);
    let region = region.filter(|region| slice.extents.len() == shape.len() && region.is_within(shape));
    region.ok_or_else(|| err!(DataLoss, "a stored slice does not lie within the shape {shape:?}"))
}

/// Zero, the name, the rank, then each start and length. A full extent has length -1.
pub fn key(name: &[u8], slice: &proto::Slice) -> Vec<u8> {
    let mut key = Vec::with_capacity(name.len() + 16);
    ordered_code::put_unsigned(&mut key, 0);
    ordered_code::put_string(&mut key, name);
    ordered_code::put_unsigned(&mut key, slice.extents.len() as u64);
    for extent in &slice.extents {
        ordered_code::put_signed(&mut key, extent.start);
        ordered_code::put_signed(&mut key, extent.length.unwrap_or(-1));
    }
    key
}
