//! Decodes one Feature message by protobuf's merge rules: lists of one kind are concatenated, and the last
//! kind wins.

use super::layout::{FEATURES, ITEM, KEY, LISTS, VALUE};
use crate::encoding::wire::{self, Fields, Malformed, Value};
use crate::encoding::{short_varints, varint};
use crate::io::Bytes;
use crate::records::batch::Values;
use crate::records::strings::Strings;
use crate::runtime::cpu;
use crate::{Error, Result};

/// Packed integers of up to this size are quicker to decode one at a time.
const SHORT_RUN_BYTES: usize = 10;

/// The type of a feature's values. Each variant's number is its field number in a Feature message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bytes = 1,
    Float32 = 2,
    Int64 = 3,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Bytes, Self::Float32, Self::Int64];

    #[inline]
    pub fn from_number(number: u64) -> Option<Self> {
        Self::ALL.get((number as usize).checked_sub(1)?).copied()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Float32 => "float32",
            Self::Int64 => "int64",
        }
    }

    pub fn empty_values(self) -> Values {
        match self {
            Self::Bytes => Values::Bytes(Strings::default()),
            Self::Float32 => Values::Float32(Vec::new()),
            Self::Int64 => Values::Int64(Vec::new()),
        }
    }
}

/// Why a feature's values could not be decoded.
pub enum Unreadable {
    Malformed,
    /// A small compressed file can hold more values than fit in memory.
    OutOfMemory,
}

impl From<Malformed> for Unreadable {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

/// Makes room for `more` values, or fails without aborting the process.
#[inline]
pub fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<(), Unreadable> {
    values.try_reserve(more).map_err(|_| Unreadable::OutOfMemory)
}

/// The maps of an Example, each with whether it holds feature lists.
#[inline]
pub fn maps(example: &[u8]) -> impl Iterator<Item = Result<(bool, &[u8]), Malformed>> {
    Fields(example).filter_map(|field| match field {
        Ok((section @ (FEATURES | LISTS), Value::Bytes(map))) => Some(Ok((section == LISTS, map))),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    })
}

/// Visits each map entry of an Example: whether it is a feature list, its key, and the entry.
pub fn for_each_entry<'a>(
    example: &'a [u8],
    mut visit: impl FnMut(bool, &'a [u8], &'a [u8]),
) -> Result<(), Malformed> {
    for map in maps(example) {
        let (is_sequence, map) = map?;
        for entry in wire::repeated(map, ITEM) {
            let entry = entry?;
            visit(is_sequence, key_of(entry)?, entry);
        }
    }
    Ok(())
}

#[inline(always)]
pub fn key_of(entry: &[u8]) -> Result<&[u8], Malformed> {
    match usual_entry(entry) {
        Some((key, _)) => Ok(key),
        None => Ok(wire::last(entry, KEY)?.unwrap_or_default()),
    }
}

/// Splits a map entry that is exactly a key followed by a value, as nearly all are.
#[inline(always)]
pub fn usual_entry(entry: &[u8]) -> Option<(&[u8], &[u8])> {
    let (key, rest) = wire::split_first(entry, KEY)?;
    Some((key, wire::only(rest, VALUE)?))
}

/// Appends a feature's values to `out` if its kind is `wanted`, and returns the kind that it has. `parts` has
/// one item for each occurrence of the Feature message. If there is an `owner`, they all lie within it.
#[inline]
pub fn decode<'a>(
    parts: impl Iterator<Item = Result<&'a [u8], Malformed>>,
    wanted: Kind,
    owner: Option<&Bytes>,
    out: &mut Values,
) -> Result<Option<Kind>, Unreadable> {
    let start = out.count();
    let mut found = None;
    for part in parts {
        for field in Fields(part?) {
            let (number @ 1..=3, Value::Bytes(list)) = field? else { continue };
            found = Kind::from_number(number);
            if found == Some(wanted) {
                append(list, owner, out)?;
            } else {
                out.truncate(start);
            }
        }
    }
    Ok(found)
}

/// Decodes a feature of any kind. Returns `None` if it has no kind.
pub fn decode_any<'a>(
    parts: impl Iterator<Item = Result<&'a [u8], Malformed>> + Clone,
) -> Result<Option<(Kind, Values)>, Unreadable> {
    // The first pass finds the kind. Only a kind other than int64 needs a second.
    let mut values = Kind::Int64.empty_values();
    let Some(kind) = decode(parts.clone(), Kind::Int64, None, &mut values)? else { return Ok(None) };
    if kind != Kind::Int64 {
        values = kind.empty_values();
        decode(parts, kind, None, &mut values)?;
    }
    Ok(Some((kind, values)))
}

/// Appends the values of a list message, which is of the same kind as `out`.
#[inline]
pub fn append(list: &[u8], owner: Option<&Bytes>, out: &mut Values) -> Result<(), Unreadable> {
    for field in Fields(list) {
        let (ITEM, value) = field? else { continue };
        append_item(value, owner, out)?;
    }
    Ok(())
}

#[inline(always)]
pub fn append_item(item: Value, owner: Option<&Bytes>, out: &mut Values) -> Result<(), Unreadable> {
    match (out, item) {
        (Values::Bytes(out), Value::Bytes(bytes)) => {
            out.push_from(bytes, owner).map_err(|_| Unreadable::OutOfMemory)?;
        }
        (Values::Int64(out), Value::Varint(number)) => {
            reserve(out, 1)?;
            out.push(number as i64);
        }
        (Values::Int64(out), Value::Bytes(mut packed)) if packed.len() <= SHORT_RUN_BYTES => {
            while !packed.is_empty() {
                reserve(out, 1)?;
                out.push(varint::take(&mut packed).ok_or(Malformed)? as i64);
            }
        }
        (Values::Int64(out), Value::Bytes(mut packed)) => {
            short_varints::take_into(&mut packed, out).map_err(|_| Unreadable::OutOfMemory)?;
            if !packed.is_empty() {
                cpu::with_wide_vectors(
                    #[inline(always)]
                    || append_packed(packed, out),
                )?;
            }
        }
        (Values::Float32(out), Value::Bytes(bytes) | Value::Fixed(bytes @ [_, _, _, _])) => {
            let (floats, remainder) = bytes.as_chunks();
            if !remainder.is_empty() {
                return Err(Unreadable::Malformed);
            }
            reserve(out, floats.len())?;
            out.extend(floats.iter().map(|float| f32::from_le_bytes(*float)));
        }
        _ => return Err(Unreadable::Malformed),
    }
    Ok(())
}

#[inline(always)]
fn append_packed(packed: &[u8], out: &mut Vec<i64>) -> Result<(), Unreadable> {
    let start = out.len();
    let count = varint::count(packed);
    reserve(out, count)?;
    out.resize(start + count, 0);
    let (_, slots) = out.split_at_mut(start);
    varint::decode_into(packed, slots, |number| number as i64).ok_or(Unreadable::Malformed)
}

pub fn not_an_example() -> Error {
    err!(Format, "not an Example message (without features=, records are read as bytes)")
}
