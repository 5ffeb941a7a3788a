//! Walks protobuf messages in place, since decoding them into structs would copy their large fields.

use std::ops::Range;

use super::varint;
use crate::Error;

/// The wire types, which are the low three bits of a field's tag. The field's number is the rest.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// The error for bytes that are not a protobuf message. It has no fields, to keep hot loops cheap.
#[derive(Clone, Debug)]
pub struct Malformed;

impl From<Malformed> for Error {
    fn from(_: Malformed) -> Self {
        err!(DataLoss, "malformed protobuf message")
    }
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(&'a [u8]),
    /// Length-delimited: bytes, a string, a message or a packed list.
    Bytes(&'a [u8]),
}

/// The fields of a message, as (number, value), in stored order.
#[derive(Clone)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline(always)]
    fn take(&mut self) -> Option<(u64, Value<'a>)> {
        let tag = varint::take(&mut self.0)?;
        // A field's number is at least 1, and a tag fits 32 bits.
        if !(8..1 << 32).contains(&tag) {
            return None;
        }
        let value = match tag & 7 {
            VARINT => Value::Varint(varint::take(&mut self.0)?),
            FIXED_64 => Value::Fixed(self.0.split_off(..8)?),
            FIXED_32 => Value::Fixed(self.0.split_off(..4)?),
            LENGTH_DELIMITED => {
                let len = varint::take(&mut self.0)?;
                Value::Bytes(self.0.split_off(..len as usize)?)
            }
            _ => return None,
        };
        Some((tag >> 3, value))
    }

    /// Each field with its own bytes, tag included, for copying it through unchanged.
    pub fn with_bytes(mut self) -> impl Iterator<Item = Result<(u64, Value<'a>, &'a [u8]), Malformed>> {
        std::iter::from_fn(move || {
            let before = self.0;
            let field = self.next()?;
            let consumed = before.len() - self.0.len();
            let bytes = before.get(..consumed)?;
            Some(field.map(|(number, value)| (number, value, bytes)))
        })
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u64, Value<'a>), Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let field = self.take();
        if field.is_none() {
            // Nothing after a malformed field can be trusted, so the walk ends.
            self.0 = &[];
        }
        Some(field.ok_or(Malformed))
    }
}

/// Every length-delimited field of this number.
#[inline(always)]
pub fn repeated(message: &[u8], number: u64) -> Repeated<'_> {
    Repeated { fields: Fields(message), number }
}

#[derive(Clone)]
pub struct Repeated<'a> {
    fields: Fields<'a>,
    number: u64,
}

impl<'a> Iterator for Repeated<'a> {
    type Item = Result<&'a [u8], Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.fields.next()? {
                Ok((found, Value::Bytes(bytes))) if found == self.number => return Some(Ok(bytes)),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

/// The last length-delimited field of this number.
#[inline(always)]
pub fn last(message: &[u8], number: u64) -> Result<Option<&[u8]>, Malformed> {
    let mut found = None;
    for bytes in repeated(message, number) {
        found = Some(bytes?);
    }
    Ok(found)
}

/// The tag of a length-delimited field of this number, which is below 16.
pub const fn tag(number: u64) -> u8 {
    (number << 3 | LENGTH_DELIMITED) as u8
}

/// Splits off a length-delimited field of this number, which is below 16, if the message starts with one.
#[inline(always)]
pub fn split_first(message: &[u8], number: u64) -> Option<(&[u8], &[u8])> {
    let mut rest = message.strip_prefix(&[tag(number)])?;
    let len = varint::take(&mut rest)?;
    rest.split_at_checked(len as usize)
}

/// Like `split_first`, if that field is all of the message.
#[inline(always)]
pub fn only(message: &[u8], number: u64) -> Option<&[u8]> {
    let (field, rest) = split_first(message, number)?;
    rest.is_empty().then_some(field)
}

/// The last varint field of this number, or zero.
pub fn last_varint(message: &[u8], number: u64) -> Result<u64, Malformed> {
    let mut last = 0;
    for field in Fields(message) {
        if let (found, Value::Varint(value)) = field?
            && found == number
        {
            last = value;
        }
    }
    Ok(last)
}

/// Where `inner` lies in `outer`, of which it must be a subslice.
#[inline(always)]
pub fn range_in(outer: &[u8], inner: &[u8]) -> Range<usize> {
    let start = inner.as_ptr().addr().saturating_sub(outer.as_ptr().addr());
    start..start + inner.len()
}

/// The `N` bytes of `outer` that start where its subslice `inner` does, if there are that many. Reading a
/// fixed number of bytes avoids a branch on the length of `inner`.
#[inline(always)]
pub fn window<'a, const N: usize>(outer: &'a [u8], inner: &[u8]) -> Option<&'a [u8; N]> {
    outer.get(range_in(outer, inner).start..)?.first_chunk()
}

/// Starts a length-delimited field, whose `len` bytes the caller adds.
#[inline(always)]
pub fn put_header(out: &mut Vec<u8>, number: u64, len: u64) {
    varint::put(out, number << 3 | LENGTH_DELIMITED);
    varint::put(out, len);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, number: u64, bytes: &[u8]) {
    put_header(out, number, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// One length-delimited field, encoded.
pub fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(bytes.len() + 8);
    put_bytes(&mut out, number, bytes);
    out
}

/// The encoded size of a length-delimited field of `len` bytes.
#[inline]
pub fn field_len(number: u64, len: u64) -> u64 {
    varint::len(number << 3) + varint::len(len) + len
}
