//! Finds the next sound record after damage, in time linear in the file.

use super::frame::{self, HEADER, OVERHEAD};
use crate::records::Place;
use crate::runtime::interrupt;
use crate::{Kind, Result};

/// False headers can claim the same bytes again and again. So checksumming for nothing is rationed:
/// this many times the bytes passed so far, and a start.
const WASTE_FACTOR: u64 = 4;
const WASTE_ALLOWANCE: u64 = 64 << 20;

/// Moves from a damaged record to the next sound header, or to the end.
pub fn pass_damage(place: &mut Place) -> Result<()> {
    let stream = &mut place.stream;
    if let Some(len) = frame::parse_header(stream.peek(HEADER)?) {
        let size = len + OVERHEAD;
        let is_whole = match frame::peek(stream, len) {
            Err(error) if error.kind == Kind::DataLoss => false,
            other => other.map(|_| true)?,
        };
        if is_whole {
            place.wasted += size;
            // If another record follows, only the payload is damaged, and anything in it that looks
            // like a record is data. If not, bytes went missing, and real records may lie within.
            let after = stream.peek(size + HEADER).ok().and_then(|ahead| ahead.get(size as usize..));
            let length_holds =
                after.is_some_and(|after| after.is_empty() || frame::parse_header(after).is_some());
            if length_holds || place.wasted > WASTE_FACTOR * stream.position() + WASTE_ALLOWANCE {
                return stream.skip(size).map(drop);
            }
        }
    }

    stream.skip(1)?;
    loop {
        interrupt::check()?;
        let ahead = stream.peek(HEADER)?;
        let ahead = ahead.get(..1 << 20).unwrap_or(ahead);
        // No record has a terabyte, and testing for that is far cheaper than a checksum.
        let is_header =
            |bytes: &[u8]| bytes.get(5..8) == Some(&[0; 3]) && frame::parse_header(bytes).is_some();
        let (found, seen) = (ahead.windows(HEADER as usize).position(is_header), ahead.len() as u64);
        match found {
            Some(offset) => return stream.skip(offset as u64).map(drop),
            None if seen < HEADER => return stream.skip(seen).map(drop),
            None => stream.skip(seen - (HEADER - 1))?,
        };
    }
}
