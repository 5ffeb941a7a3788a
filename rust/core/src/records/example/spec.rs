//! What is to be read of one feature, and how its stored values become those of its column.

use flate2::Decompress;

use super::encoded::{ArrayDecoder, Encoding};
use super::feature::Kind;
use super::shape::Shape;
use crate::Result;
use crate::codec::narrow::{FloatType, IntegerType};
use crate::records::batch::{Column, Values};
use crate::tensor::DType;

/// The most values that a column reserves room for before any is parsed.
const MAX_RESERVED_VALUES: usize = 1 << 20;
const MAX_ROW_ELEMENTS: u64 = 1 << 31;

pub struct Feature {
    pub(super) name: String,
    /// What the records store.
    pub(super) kind: Kind,
    pub(super) shape: Shape,
    /// Whether it is a SequenceExample's feature list.
    pub(super) sequence: bool,
    /// Stands in for an absent feature or step. It is of the column's kind.
    pub(super) default: Option<Values>,
    pub(super) conversion: Option<Conversion>,
    /// What one element adds to the count of the column's values: its size if they are plain, or else 1.
    pub(super) element_size: usize,
    /// The same for one row of the column.
    pub(super) row_size: usize,
    dtype: DType,
}

#[derive(Clone, Copy)]
pub(super) enum Conversion {
    Integers(IntegerType),
    Floats(FloatType),
    Decode(Encoding),
}

impl Feature {
    pub fn new(
        name: String,
        dtype: DType,
        shape: Shape,
        encoding: Option<Encoding>,
        sequence: bool,
    ) -> Result<Self> {
        let (kind, conversion) = stored_as(dtype, encoding)?;
        let elements = shape.row().iter().fold(1u64, |product, &dim| product.saturating_mul(dim));
        let is_valid = elements <= MAX_ROW_ELEMENTS && (elements > 0 || !shape.is_ragged());
        ensure!(is_valid, InvalidArgument, "no feature can have the shape {shape}");
        let element_size = if conversion.is_some() { dtype.size().max(1) as usize } else { 1 };
        let row_size = elements as usize * element_size;
        Ok(Self { name, kind, shape, sequence, default: None, conversion, element_size, row_size, dtype })
    }

    /// Gives it a default of numbers, as the plain elements of its dtype.
    pub fn set_default_numbers(&mut self, plain: &[u8]) -> Result<()> {
        self.default = Some(match self.no_values() {
            Values::Plain(_) => Values::Plain(plain.to_vec().into()),
            Values::Int64(_) => Values::Int64(bytemuck::pod_collect_to_vec(plain)),
            Values::Float32(_) => Values::Float32(bytemuck::pod_collect_to_vec(plain)),
            Values::Bytes(_) => return Err(err!(InvalidArgument, "the default of bytes is no number")),
        });
        Ok(())
    }

    pub fn set_default_strings(&mut self, strings: &[impl AsRef<[u8]>]) -> Result<()> {
        let Values::Bytes(mut values) = self.no_values() else {
            return Err(err!(InvalidArgument, "the default of {} is no string", self.dtype));
        };
        for string in strings {
            values.push(string.as_ref())?;
        }
        self.default = Some(Values::Bytes(values));
        Ok(())
    }

    /// How many levels of offsets its column has: one for steps, and one for rows.
    pub fn levels(&self) -> usize {
        usize::from(self.sequence) + usize::from(self.shape.is_ragged())
    }

    /// Whether its values may be far larger than what is stored.
    pub(super) fn expands(&self) -> bool {
        matches!(self.conversion, Some(Conversion::Decode(Encoding::Zlib | Encoding::Tensor)))
    }

    fn no_values(&self) -> Values {
        if self.conversion.is_none() || self.dtype == DType::STRING {
            return self.kind.no_values();
        }
        Values::Plain(Vec::new().into())
    }

    pub(super) fn empty_column(&self, records: usize) -> Column {
        let mut values = self.no_values();
        if !self.shape.is_ragged() {
            values.reserve(self.row_size.saturating_mul(records).min(MAX_RESERVED_VALUES));
        }
        Column { values, offsets: vec![vec![0]; self.levels()] }
    }

    /// Appends `stored`, which is of the feature's kind, to its column's values.
    pub(super) fn convert(
        &self,
        conversion: Conversion,
        stored: &Values,
        inflater: &mut Option<Decompress>,
        out: &mut Values,
    ) -> Result<()> {
        match (conversion, stored, out) {
            (Conversion::Integers(target), Values::Int64(values), Values::Plain(out)) => {
                target.append(values, &mut out.bytes)
            }
            (Conversion::Floats(target), Values::Float32(values), Values::Plain(out)) => {
                target.append(values, &mut out.bytes)
            }
            (Conversion::Decode(encoding), Values::Bytes(values), out) => {
                let mut decoder = ArrayDecoder::new(self.dtype, &self.shape, values);
                for value in values.iter() {
                    decoder.append(encoding, value, inflater, out)?;
                }
                Ok(())
            }
            _ => unreachable!("`new` chose the kind and the column for the conversion"),
        }
    }
}

fn stored_as(dtype: DType, encoding: Option<Encoding>) -> Result<(Kind, Option<Conversion>)> {
    if let Some(encoding) = encoding {
        let has_sizes = dtype != DType::STRING || matches!(encoding, Encoding::Tensor);
        ensure!(has_sizes, InvalidArgument, r#"of the encodings, only "tensor" can hold bytes"#);
        return Ok((Kind::Bytes, Some(Conversion::Decode(encoding))));
    }
    if let Some(target) = IntegerType::of(dtype) {
        return Ok((Kind::Int64, Some(Conversion::Integers(target))));
    }
    if let Some(target) = FloatType::of(dtype) {
        return Ok((Kind::Float32, Some(Conversion::Floats(target))));
    }
    match dtype.name() {
        "string" => Ok((Kind::Bytes, None)),
        "float32" => Ok((Kind::Float32, None)),
        "int64" => Ok((Kind::Int64, None)),
        _ => Err(err!(InvalidArgument, "a feature of {dtype} needs an encoding")),
    }
}
