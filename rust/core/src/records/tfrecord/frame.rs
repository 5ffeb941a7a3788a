//! The framing of one record.

use std::sync::Arc;

use crate::encoding::crc;
use crate::io::{Compression, GZIP_MAGIC, Source, Stream};
use crate::{Cause, Error, Kind, Result};

pub const HEADER: u64 = 12;
/// The bytes of a record that are not payload.
pub const OVERHEAD: u64 = HEADER + 4;

/// The payload's length, if `bytes` start with a sound header.
#[inline]
pub fn parse_header(bytes: &[u8]) -> Option<u64> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (len, is_sound) =
        (u64::from_le_bytes(*len), crc::matches(u32::from_le_bytes(*rest.first_chunk()?), crc::of(len)));
    (is_sound && len < 1 << 62).then_some(len)
}

pub fn starts_like_records(head: &[u8]) -> bool {
    parse_header(head).is_some()
}

/// The length of the stream's next payload, or nothing at its sound end.
#[inline]
pub fn next_len(stream: &mut Stream) -> Result<Option<u64>> {
    let ahead = stream.peek(HEADER)?;
    match parse_header(ahead) {
        Some(len) => Ok(Some(len)),
        None if ahead.is_empty() => Ok(None),
        None if (ahead.len() as u64) < HEADER => Err(cut_short(HEADER, ahead.len() as u64)),
        None => Err(err!(DataLoss, "the checksum of its length does not match").because(Cause::NoHeader)),
    }
}

/// All of the stream's next record, whose header gave `len`.
#[inline]
pub fn peek(stream: &mut Stream, len: u64) -> Result<&[u8]> {
    let needed = len + OVERHEAD;
    if let Some(left) = stream.remaining().filter(|&left| left < needed) {
        return Err(cut_short(needed, left));
    }
    let ahead = stream.peek(needed)?;
    ahead.get(..needed as usize).ok_or_else(|| cut_short(needed, ahead.len() as u64))
}

/// Verifies the payload of one whole record.
#[inline]
pub fn verify_payload(record: &[u8]) -> Result<()> {
    let parts = record.get(HEADER as usize..).and_then(<[u8]>::split_last_chunk);
    let (payload, masked) = parts.ok_or_else(|| cut_short(OVERHEAD, record.len() as u64))?;
    crc::expect(u32::from_le_bytes(*masked), crc::of(payload))
}

#[cold]
pub fn cut_short(needed: u64, left: u64) -> Error {
    err!(
        DataLoss,
        "cut short: {needed} bytes are needed, but {left} are left (an unfinished download or write?)"
    )
    .because(Cause::CutShort)
}

/// Says which record an error is about. A first record that fails may mean another kind of file.
#[cold]
pub fn blame(error: Error, source: &Source, record: u64, offset: u64) -> Error {
    let error = match source.foreign_kind().filter(|_| offset == 0 && error.kind == Kind::DataLoss) {
        Some(kind) => kind.explain(error),
        None => error,
    };
    error.in_file(source.path()).in_record(record).at_offset(offset)
}

/// Two bytes make a zlib header by chance too often, so what they inflate to has to fit as well.
pub fn detect(source: &Arc<Source>) -> Result<Option<Compression>> {
    let head = source.head(HEADER)?;
    if head.is_empty() || starts_like_records(&head) {
        return Ok(None);
    }
    if head.starts_with(GZIP_MAGIC) {
        return Ok(Some(Compression::Gzip));
    }
    if next_len(&mut Stream::new(source, Some(Compression::Zlib))?).is_ok() {
        return Ok(Some(Compression::Zlib));
    }
    match source.foreign_kind() {
        Some(kind) => Err(kind.refusal("a TFRecord file")),
        // A length has high bytes of zero. Without them, this is more likely damaged zlib.
        None if matches!(head[..], [0x78, 0x01 | 0x5e | 0x9c | 0xda, _, _, _, ref high @ ..] if !high.starts_with(&[0; 3])) => {
            Ok(Some(Compression::Zlib))
        }
        None => Ok(None),
    }
}

pub fn put(out: &mut impl FnMut(&[u8]) -> Result<()>, payload: &[u8]) -> Result<()> {
    let len = (payload.len() as u64).to_le_bytes();
    let checksum = |bytes: &[u8]| crc::mask(crc::of(bytes)).to_le_bytes();
    [&len[..], &checksum(&len), payload, &checksum(payload)].into_iter().try_for_each(out)
}
