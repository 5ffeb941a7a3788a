//! Encodes an Example, with its keys sorted so that equal features give equal bytes.

use super::feature::Kind;
use super::layout::{FEATURES, ITEM, KEY, VALUE};
use crate::Result;
use crate::encoding::{varint, wire};

pub enum List<'a> {
    /// A feature of no kind, which is what an empty Python list becomes.
    Unset,
    Bytes(Vec<&'a [u8]>),
    Float32(&'a [f32]),
    Int64(&'a [i64]),
}

impl List<'_> {
    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Unset => None,
            Self::Bytes(_) => Some(Kind::Bytes),
            Self::Float32(_) => Some(Kind::Float32),
            Self::Int64(_) => Some(Kind::Int64),
        }
    }

    /// The size of the packed numbers.
    fn packed_len(&self) -> u64 {
        match self {
            Self::Float32(floats) => 4 * floats.len() as u64,
            Self::Int64(numbers) => numbers.iter().map(|&number| varint::len(number as u64)).sum(),
            Self::Unset | Self::Bytes(_) => 0,
        }
    }

    /// The size of the list message.
    fn message_len(&self) -> u64 {
        if let Self::Bytes(strings) = self {
            return strings.iter().map(|string| wire::field_len(ITEM, string.len() as u64)).sum();
        }
        match self.packed_len() {
            0 => 0,
            len => wire::field_len(ITEM, len),
        }
    }

    /// Appends the fields of the list message. An empty list has none.
    fn put_values(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bytes(strings) => {
                for string in strings {
                    wire::put_bytes(out, ITEM, string);
                }
            }
            Self::Float32(floats) if !floats.is_empty() => {
                wire::put_bytes(out, ITEM, bytemuck::cast_slice(floats));
            }
            Self::Int64(numbers) if !numbers.is_empty() => {
                wire::put_header(out, ITEM, self.packed_len());
                for &number in *numbers {
                    varint::put(out, number as u64);
                }
            }
            Self::Unset | Self::Float32(_) | Self::Int64(_) => {}
        }
    }
}

/// The sizes of one feature's nested messages, which their headers state.
struct Sizes {
    list: u64,
    feature: u64,
    entry: u64,
}

impl Sizes {
    fn of(key: &str, values: &List) -> Self {
        let list = values.message_len();
        let feature = match values.kind() {
            Some(kind) => wire::field_len(kind as u64, list),
            None => 0,
        };
        let entry = wire::field_len(KEY, key.len() as u64) + wire::field_len(VALUE, feature);
        Self { list, feature, entry }
    }
}

/// Fails if the encoded Example does not fit in memory.
pub fn try_encode(mut features: Vec<(&str, List)>) -> Result<Vec<u8>> {
    features.sort_by_key(|(key, _)| *key);
    let all_sizes: Vec<_> = features.iter().map(|(key, list)| Sizes::of(key, list)).collect();
    let map_len = all_sizes.iter().map(|sizes| wire::field_len(ITEM, sizes.entry)).sum();

    let example_len = wire::field_len(FEATURES, map_len);
    let mut out = Vec::new();
    out.try_reserve_exact(example_len as usize)
        .map_err(|_| err!(OutOfMemory, "an Example of {example_len} bytes does not fit in memory"))?;

    wire::put_header(&mut out, FEATURES, map_len);
    for ((key, list), sizes) in features.iter().zip(all_sizes) {
        wire::put_header(&mut out, ITEM, sizes.entry);
        wire::put_bytes(&mut out, KEY, key.as_bytes());
        wire::put_header(&mut out, VALUE, sizes.feature);
        if let Some(kind) = list.kind() {
            wire::put_header(&mut out, kind as u64, sizes.list);
            list.put_values(&mut out);
        }
    }
    Ok(out)
}
