//! Finds where decoding can start in a run of varints.

use crate::Result;
use crate::catalog::{Encoding, SeekPoint, Stored};
use crate::encoding::varint;
use crate::io::CHUNK_BYTES;
use crate::io::fetch::{self, Request};
use crate::runtime::parallel::chunks;

/// A point about every `CHUNK_BYTES`, from the first element to one past the last. Other encodings have none.
pub(super) fn seek_points(stored: &Stored, elements: u64) -> Result<&[SeekPoint]> {
    let Encoding::Varints(points) = &stored.encoding else { return Ok(&[]) };
    Ok(points.get_or_try_init(|| count(stored, elements).map(Box::new))?)
}

fn count(stored: &Stored, elements: u64) -> Result<Vec<SeekPoint>> {
    let ranges = chunks(stored.range.clone(), CHUNK_BYTES);
    let requests: Vec<_> = ranges.map(|range| Request { source: &stored.source, range }).collect();
    let counted = fetch::each(&requests, |position, view| {
        let range = &requests[position].range;
        let bytes = view.bytes(range.clone())?;
        let last_end = bytes.iter().rposition(|&byte| byte < 0x80);
        let last_end =
            last_end.ok_or_else(|| err!(DataLoss, "malformed values at offset {}", range.start))?;
        Ok((varint::count(bytes) as u64, range.start + last_end as u64 + 1))
    })?;

    let mut last = SeekPoint { element: 0, offset: stored.range.start };
    let mut points = vec![last];
    for (count, offset) in counted {
        last = SeekPoint { element: last.element + count, offset };
        points.push(last);
    }
    let is_complete = last.element == elements && last.offset == stored.range.end;
    ensure!(is_complete, DataLoss, "expected {elements} values, found {}", last.element);
    Ok(points)
}
