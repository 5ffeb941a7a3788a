//! Walks protobuf messages in place, where building a tree of them would copy their bulk.

use std::ops::Range;

use super::varint;
use crate::Error;

/// The bytes are not a protobuf message. It carries nothing, to keep hot loops cheap.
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
        let tag = varint::take(&mut self.0).filter(|tag| (8..1 << 32).contains(tag))?;
        let value = match tag & 7 {
            0 => Value::Varint(varint::take(&mut self.0)?),
            1 => Value::Fixed(self.0.split_off(..8)?),
            5 => Value::Fixed(self.0.split_off(..4)?),
            2 => {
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
            let bytes = before.get(..before.len() - self.0.len())?;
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
            self.0 = &[];
        }
        Some(field.ok_or(Malformed))
    }
}

/// Every length-delimited field of this number.
#[inline(always)]
pub fn repeated(message: &[u8], number: u64) -> Repeated<'_> {
    Repeated(Fields(message), number)
}

#[derive(Clone)]
pub struct Repeated<'a>(Fields<'a>, u64);

impl<'a> Iterator for Repeated<'a> {
    type Item = Result<&'a [u8], Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.0.next()? {
                Ok((found, Value::Bytes(bytes))) if found == self.1 => return Some(Ok(bytes)),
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

/// The last varint field of this number, or zero.
pub fn last_varint(message: &[u8], number: u64) -> Result<u64, Malformed> {
    Fields(message).try_fold(0, |latest, field| match field? {
        (found, Value::Varint(value)) if found == number => Ok(value),
        _ => Ok(latest),
    })
}

/// Where `inner`, which walking `outer` gave, lies in it.
#[inline(always)]
pub fn range_in(outer: &[u8], inner: &[u8]) -> Range<usize> {
    let start = inner.as_ptr().addr().saturating_sub(outer.as_ptr().addr());
    start..start + inner.len()
}

/// Starts a length-delimited field, whose `len` bytes the caller adds.
pub fn put_header(out: &mut Vec<u8>, number: u64, len: u64) {
    varint::put(out, number << 3 | 2);
    varint::put(out, len);
}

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
pub fn field_len(number: u64, len: u64) -> u64 {
    varint::len(number << 3) + varint::len(len) + len
}
