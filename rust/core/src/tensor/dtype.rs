//! TensorFlow's data types.

use std::fmt;

use crate::Result;

/// A number of TensorFlow's `DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DType(u8);

/// How a `TensorProto` holds a dtype's values, with the number of the field that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Little-endian bytes, as in memory.
    Plain(u8),
    Signed(u8),
    Unsigned(u8),
    Strings,
    /// Has a name but no values that we can read.
    Opaque,
}

use Storage::{Opaque, Plain, Signed, Strings, Unsigned};

/// Name, bytes an element, storage. The position is the number.
const TABLE: [(&str, u8, Storage); 34] = [
    ("unknown", 0, Opaque),
    ("float32", 4, Plain(5)),
    ("float64", 8, Plain(6)),
    ("int32", 4, Signed(7)),
    ("uint8", 1, Unsigned(7)),
    ("int16", 2, Signed(7)),
    ("int8", 1, Signed(7)),
    ("string", 0, Strings),
    ("complex64", 8, Plain(9)),
    ("int64", 8, Signed(10)),
    ("bool", 1, Unsigned(11)),
    ("qint8", 1, Signed(7)),
    ("quint8", 1, Unsigned(7)),
    ("qint32", 4, Signed(7)),
    ("bfloat16", 2, Unsigned(13)),
    ("qint16", 2, Signed(7)),
    ("quint16", 2, Unsigned(7)),
    ("uint16", 2, Unsigned(7)),
    ("complex128", 16, Plain(12)),
    ("float16", 2, Unsigned(13)),
    ("resource", 0, Opaque),
    ("variant", 0, Opaque),
    ("uint32", 4, Unsigned(16)),
    ("uint64", 8, Unsigned(17)),
    ("float8_e5m2", 1, Plain(18)),
    ("float8_e4m3fn", 1, Plain(18)),
    ("float8_e4m3fnuz", 1, Plain(18)),
    ("float8_e4m3b11fnuz", 1, Plain(18)),
    ("float8_e5m2fnuz", 1, Plain(18)),
    ("int4", 1, Signed(7)),
    ("uint4", 1, Unsigned(7)),
    ("int2", 1, Signed(7)),
    ("uint2", 1, Unsigned(7)),
    ("float4_e2m1fn", 1, Plain(18)),
];

impl DType {
    pub const COUNT: usize = TABLE.len();
    pub const UNKNOWN: Self = Self(0);
    pub const UINT8: Self = Self(4);
    pub const STRING: Self = Self(7);
    pub const BOOL: Self = Self(10);
    pub const VARIANT: Self = Self(21);

    /// A type from a later TensorFlow is `UNKNOWN`, so that its tensor does not block the others.
    pub fn from_number(number: i32) -> Self {
        // TF 1 marks mutable edges with twins numbered 100 higher.
        let number = if number > 100 { number - 100 } else { number };
        u8::try_from(number).ok().filter(|&n| usize::from(n) < Self::COUNT).map_or(Self::UNKNOWN, Self)
    }

    /// A dtype that has values.
    pub fn from_name(name: &str) -> Result<Self> {
        let found = TABLE.iter().position(|(known, _, storage)| *known == name && *storage != Opaque);
        found
            .map(|number| Self(number as u8))
            .ok_or_else(|| err!(InvalidArgument, "unsupported dtype {name:?}"))
    }

    pub fn number(self) -> i32 {
        self.0.into()
    }

    #[inline]
    fn row(self) -> (&'static str, u8, Storage) {
        TABLE.get(usize::from(self.0)).copied().unwrap_or(TABLE[0])
    }

    pub fn name(self) -> &'static str {
        self.row().0
    }

    /// Bytes an element, or 0 if they vary. Sub-byte types are not packed.
    #[inline]
    pub fn size(self) -> u64 {
        self.row().1.into()
    }

    pub fn storage(self) -> Storage {
        self.row().2
    }

    /// The unit of alignment and of byte order: half an element for complex numbers.
    pub fn component_size(self) -> u64 {
        if matches!(self.storage(), Plain(9 | 12)) { self.size() / 2 } else { self.size() }
    }

    /// The bits of its byte that a sub-byte type uses. The others may hold anything in a file.
    #[inline]
    pub fn value_mask(self) -> Option<u8> {
        match self.0 {
            29 | 30 | 33 => Some(0x0f),
            31 | 32 => Some(0x03),
            _ => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
