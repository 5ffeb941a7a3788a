//! Finds the values in a map entry with the usual layout, which protobuf's own writers produce: a key, then one
//! Feature message with one list, whose numbers are in one packed run.
//!
//! Most features have few values, so finding them costs more than decoding them. Each function here returns
//! `None` for any other layout, valid or not. The caller then uses `feature::decode`.

use super::feature::{self, Kind};
use super::layout::{ITEM, VALUE};
use crate::encoding::{varint, wire};
use crate::records::batch::Values;

/// The kind and the list message of a plain feature's entry. `rest` is the part of the entry after its key.
#[inline(always)]
pub fn list(rest: &[u8]) -> Option<(Kind, &[u8])> {
    let feature = wire::only(rest, VALUE)?;
    let number = u64::from(feature.first()? >> 3);
    let kind = Kind::from_number(number)?;
    Some((kind, wire::only(feature, number)?))
}

/// The list of a Feature message, if it is of `kind`: packed numbers, or the fields that hold strings.
#[inline(always)]
pub fn list_of(feature: &[u8], kind: Kind) -> Option<&[u8]> {
    let list = wire::only(feature, kind as u64)?;
    if kind == Kind::Bytes || list.is_empty() { Some(list) } else { wire::only(list, ITEM) }
}

/// Like `list_of`, for the entry of a plain feature.
#[inline(always)]
pub fn entry_list(entry: &[u8], kind: Kind) -> Option<&[u8]> {
    let (_, feature) = feature::usual_entry(entry)?;
    list_of(feature, kind)
}

/// Encodes values as `list_of` gives them. Returns `None` if they are of no kind that Examples store.
pub fn encode_list(values: &Values) -> Option<Vec<u8>> {
    let mut list = Vec::new();
    match values {
        Values::Bytes(strings) => strings.iter().for_each(|string| wire::put_bytes(&mut list, ITEM, string)),
        Values::Float32(floats) => list.extend(floats.iter().flat_map(|float| float.to_le_bytes())),
        Values::Int64(integers) => {
            integers.iter().for_each(|&integer| varint::put(&mut list, integer as u64))
        }
        Values::Plain(_) | Values::Arrays(_) => return None,
    }
    Some(list)
}

/// Counts the values in a list message of `kind`. `list` lies within `example`.
#[inline(always)]
pub fn count(kind: Kind, list: &[u8], example: &[u8]) -> Option<usize> {
    let (first, mut rest) = wire::split_first(list, ITEM)?;
    match kind {
        Kind::Bytes => {
            let mut count = 1;
            while !rest.is_empty() {
                (_, rest) = wire::split_first(rest, ITEM)?;
                count += 1;
            }
            Some(count)
        }
        _ if !rest.is_empty() => None,
        Kind::Float32 => (first.len() % 4 == 0).then_some(first.len() / 4),
        Kind::Int64 => match wire::window(example, first) {
            Some(window) if first.len() <= window.len() => varint::count_valid_in(window, first.len()),
            _ => varint::count_valid(first),
        },
    }
}
