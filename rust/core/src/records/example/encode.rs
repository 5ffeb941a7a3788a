//! Encodes an Example, with its keys sorted so that equal features give equal bytes.

use super::{FEATURES, ITEM, KEY, Kind, VALUE};
use crate::encoding::{varint, wire};

pub enum List<'a> {
    /// No kind: all that can be said of an empty Python list.
    Unset,
    Bytes(Vec<&'a [u8]>),
    Float32(&'a [f32]),
    Int64(&'a [i64]),
}

impl List<'_> {
    /// The size of the packed numbers.
    fn packed_len(&self) -> u64 {
        match self {
            Self::Float32(floats) => 4 * floats.len() as u64,
            Self::Int64(numbers) => numbers.iter().map(|&number| varint::len(number as u64)).sum(),
            Self::Unset | Self::Bytes(_) => 0,
        }
    }

    /// The kind, and the size of its list message.
    fn message(&self) -> Option<(Kind, u64)> {
        let packed =
            Some(self.packed_len()).filter(|&len| len > 0).map_or(0, |len| wire::field_len(ITEM, len));
        match self {
            Self::Unset => None,
            Self::Bytes(all) => {
                Some((Kind::Bytes, all.iter().map(|one| wire::field_len(ITEM, one.len() as u64)).sum()))
            }
            Self::Float32(_) => Some((Kind::Float32, packed)),
            Self::Int64(_) => Some((Kind::Int64, packed)),
        }
    }
}

pub fn encode(mut features: Vec<(&str, List)>) -> Vec<u8> {
    features.sort_by_key(|(key, _)| *key);
    let sizes = |(key, list): &(&str, List)| {
        let message = list.message();
        let feature = message.map_or(0, |(kind, len)| wire::field_len(kind as u64, len));
        (message, feature, wire::field_len(KEY, key.len() as u64) + wire::field_len(VALUE, feature))
    };
    let sizes: Vec<_> = features.iter().map(sizes).collect();
    let total = sizes.iter().map(|(.., entry)| wire::field_len(ITEM, *entry)).sum();

    let mut out = Vec::with_capacity(wire::field_len(FEATURES, total) as usize);
    wire::put_header(&mut out, FEATURES, total);
    for ((key, list), (message, feature, entry)) in features.iter().zip(sizes) {
        wire::put_header(&mut out, ITEM, entry);
        wire::put_bytes(&mut out, KEY, key.as_bytes());
        wire::put_header(&mut out, VALUE, feature);
        message.into_iter().for_each(|(kind, len)| wire::put_header(&mut out, kind as u64, len));
        match list {
            List::Bytes(all) => all.iter().for_each(|one| wire::put_bytes(&mut out, ITEM, one)),
            List::Float32(floats @ [_, ..]) => wire::put_bytes(&mut out, ITEM, bytemuck::cast_slice(floats)),
            List::Int64(numbers @ [_, ..]) => {
                wire::put_header(&mut out, ITEM, list.packed_len());
                numbers.iter().for_each(|&number| varint::put(&mut out, number as u64));
            }
            _ => {}
        }
    }
    out
}
