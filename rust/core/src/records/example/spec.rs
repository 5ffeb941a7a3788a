//! A feature to read: its dtype, shape and default, and how its stored values are converted.

use std::ops::Range;

use smallvec::SmallVec;

use super::block_column::LONG_LIST_BYTES;
use super::description::as_damage;
use super::encoded::{ArrayDecoder, Decoding, Encoding};
use super::feature::Kind;
use super::items::{ItemDecoder, ItemShape};
use super::shape::Shape;
use super::usual;
use crate::Result;
use crate::codec::narrow::{FloatType, IntegerType};
use crate::memory::Buffer;
use crate::records::batch::{Column, Values};
use crate::tensor::DType;

/// The most values that a column reserves room for before any is parsed.
const MAX_RESERVED_VALUES: usize = 1 << 20;
/// The same limit for a ragged column, whose size is only a guess. A small margin is added to it.
const MAX_GUESSED_VALUES: usize = 1 << 16;
/// The same limit for the offsets of an inner level.
const MAX_GUESSED_INNER_ROWS: usize = 1024;
/// A default of this size makes a batch much larger than its records.
const LARGE_DEFAULT_BYTES: usize = 4096;
const MAX_ROW_ELEMENTS: u64 = 1 << 31;

pub struct Feature {
    pub(super) name: String,
    /// What the records store.
    pub(super) kind: Kind,
    pub(super) shape: Shape,
    /// Whether it is a SequenceExample's feature list.
    pub(super) sequence: bool,
    /// The value for an absent feature or step. It is of the same kind as the column's values.
    pub(super) default: Option<Values>,
    /// `default` as a record would store it, if it is short and needs no conversion.
    pub(super) default_list: Option<Vec<u8>>,
    pub(super) conversion: Option<Conversion>,
    /// How much one element adds to `Values::count`: its size in bytes for `Plain` values, and else 1.
    pub(super) element_size: usize,
    /// How much one row of the column adds to `Values::count`.
    pub(super) row_size: usize,
    /// Whether the shape is from the data set's own description.
    pub(super) is_described: bool,
    /// Whether records may lack it. Its column then has an extra outermost level of offsets, which gives each
    /// record one row or none.
    pub(super) is_optional: bool,
    dtype: DType,
}

pub(super) enum Conversion {
    Integers(IntegerType),
    Floats(FloatType),
    Decode(Encoding),
    Items {
        decoder: ItemDecoder,
        /// How many values a record or a step must have, if that is fixed.
        count: Option<u64>,
        /// Whether the arrays may differ in shape.
        are_shaped: bool,
    },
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
        Self::with_conversion(name, dtype, shape, kind, conversion, sequence)
    }

    /// Makes a feature in which each bytes value is an array of shape `item`. The values themselves are
    /// arranged as `outer`.
    pub fn of_items(
        name: String,
        dtype: DType,
        outer: Shape,
        item: ItemShape,
        encoding: Encoding,
        sequence: bool,
    ) -> Result<Self> {
        let count = (!outer.is_ragged()).then(|| saturating_product(outer.row()));
        let known = item.known();
        let decoder = ItemDecoder::new(dtype, item, encoding)?;
        let conversion = Conversion::Items { decoder, count, are_shaped: known.is_none() };
        let row = [outer.row(), &known.unwrap_or_default()].concat();
        let shape = if outer.is_ragged() { Shape::Rows(row) } else { Shape::Fixed(row) };
        Self::with_conversion(name, dtype, shape, Kind::Bytes, Some(conversion), sequence)
    }

    fn with_conversion(
        name: String,
        dtype: DType,
        shape: Shape,
        kind: Kind,
        conversion: Option<Conversion>,
        sequence: bool,
    ) -> Result<Self> {
        let elements = saturating_product(shape.row());
        let is_valid = elements <= MAX_ROW_ELEMENTS && (elements > 0 || !shape.is_ragged());
        ensure!(is_valid, InvalidArgument, "no feature can have the shape {shape}");
        let element_size = match conversion {
            None | Some(Conversion::Items { are_shaped: true, .. }) => 1,
            Some(_) => dtype.size().max(1) as usize,
        };
        let row_size = elements as usize * element_size;
        Ok(Self {
            name,
            kind,
            shape,
            sequence,
            default: None,
            default_list: None,
            conversion,
            element_size,
            row_size,
            is_described: false,
            is_optional: false,
            dtype,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Notes that its shape is from the data set's own description.
    pub fn set_described(&mut self) {
        self.is_described = true;
    }

    /// The shape of one row of its column.
    pub fn row_shape(&self) -> &[u64] {
        self.shape.row()
    }

    /// Whether its column holds arrays that may differ in shape.
    pub fn has_shaped_arrays(&self) -> bool {
        matches!(self.conversion, Some(Conversion::Items { are_shaped: true, .. }))
    }

    /// Sets a numeric default from the raw bytes of elements of its dtype.
    pub fn set_default_numbers(&mut self, plain: &[u8]) -> Result<()> {
        let values = match self.empty_values() {
            Values::Plain(_) => Values::Plain(plain.to_vec().into()),
            Values::Int64(_) => Values::Int64(bytemuck::pod_collect_to_vec(plain)),
            Values::Float32(_) => Values::Float32(bytemuck::pod_collect_to_vec(plain)),
            Values::Bytes(_) => return Err(err!(InvalidArgument, "the default of bytes is no number")),
            Values::Arrays(_) => return Err(err!(InvalidArgument, "a default needs a shape of known sizes")),
        };
        self.set_default(values);
        Ok(())
    }

    pub fn set_default_strings(&mut self, strings: &[impl AsRef<[u8]>]) -> Result<()> {
        let Values::Bytes(mut values) = self.empty_values() else {
            return Err(err!(InvalidArgument, "the default of {} is no string", self.dtype));
        };
        for string in strings {
            values.push(string.as_ref())?;
        }
        self.set_default(Values::Bytes(values));
        Ok(())
    }

    fn set_default(&mut self, values: Values) {
        let is_short = values.bytes_from(0) < LONG_LIST_BYTES;
        self.default_list =
            if is_short && self.conversion.is_none() { usual::encode_list(&values) } else { None };
        self.default = Some(values);
    }

    /// Allows records to lack this feature. A default then applies only to the steps of a feature list.
    pub fn make_optional(&mut self) {
        self.is_optional = true;
        if !self.sequence {
            self.default = None;
            self.default_list = None;
        }
    }

    /// The number of offset levels in its column: one each for being optional, a feature list, and ragged.
    pub fn levels(&self) -> usize {
        usize::from(self.is_optional) + usize::from(self.sequence) + usize::from(self.shape.is_ragged())
    }

    /// Whether a record that lacks it adds nothing to its column but an empty row to the outermost level.
    pub(super) fn is_empty_when_absent(&self) -> bool {
        self.is_optional || self.shape.is_ragged() && (self.sequence || self.default.is_none())
    }

    /// Whether each record has one list for it, of values that are not encoded.
    pub(super) fn has_plain_lists(&self) -> bool {
        !self.sequence && !self.is_encoded()
    }

    /// Whether its stored values are bytes that hold arrays.
    fn is_encoded(&self) -> bool {
        matches!(self.conversion, Some(Conversion::Decode(_) | Conversion::Items { .. }))
    }

    /// Whether its values may be far larger than what is stored.
    pub fn expands(&self) -> bool {
        let is_compressed = matches!(
            self.conversion,
            Some(Conversion::Decode(Encoding::Zlib | Encoding::Tensor) | Conversion::Items { .. })
        );
        is_compressed
            || self.default.as_ref().is_some_and(|default| default.bytes_from(0) >= LARGE_DEFAULT_BYTES)
    }

    fn empty_values(&self) -> Values {
        if self.has_shaped_arrays() {
            return Values::Arrays(Vec::new());
        }
        if self.conversion.is_none() || self.dtype == DType::STRING {
            return self.kind.empty_values();
        }
        Values::Plain(Vec::new().into())
    }

    /// Makes an empty column with room for `records` records. A ragged one is sized by the guess
    /// `expected_values`.
    pub(super) fn empty_column(&self, records: usize, expected_values: usize) -> Column {
        let mut values = self.empty_values();
        if !self.shape.is_ragged() {
            self.make_room(&mut values, records);
        } else if expected_values > 0 {
            let with_margin = expected_values.min(MAX_GUESSED_VALUES) * 9 / 8 + 32;
            values.reserve(with_margin);
        }
        let mut offsets = SmallVec::new();
        for level in 0..self.levels() {
            // Only the outermost level is known to have a row for each record.
            let rows = if level == 0 { records } else { records.min(MAX_GUESSED_INNER_ROWS) };
            let mut starts = Vec::new();
            // A failure is ignored here: appending the records reports it.
            let _ = starts.try_reserve_exact(rows + 1);
            starts.push(0);
            offsets.push(starts);
        }
        Column { values, offsets }
    }

    /// The kind and number of the stored values that make one row, or `None` if that number varies or is
    /// zero. An encoded row is stored as one value.
    pub fn stored_row(&self) -> Option<(Kind, u64)> {
        let count = if self.is_encoded() { 1 } else { saturating_product(self.shape.row()) };
        (count > 0 && !self.shape.is_ragged()).then_some((self.kind, count))
    }

    /// Makes empty values for `append_row`, with room for this many rows. Numbers are always `Plain`.
    pub fn empty_rows(&self, rows: usize) -> Values {
        let mut values = self.empty_values();
        if matches!(values, Values::Int64(_) | Values::Float32(_)) {
            values = Values::Plain(Vec::new().into());
        }
        self.make_room(&mut values, rows);
        values
    }

    /// Appends the row whose stored values are `range` of `stored`.
    pub fn append_row(
        &self,
        stored: &Values,
        range: Range<usize>,
        decoding: &mut Decoding,
        out: &mut Values,
    ) -> Result<()> {
        if let Some(conversion) = &self.conversion {
            let start = out.count();
            self.convert(conversion, stored, range, decoding, out)?;
            let found = (out.count() - start) / self.element_size;
            let needed = self.row_size / self.element_size;
            ensure!(found == needed, InvalidArgument, "it has {found} values, but its shape needs {needed}");
            return Ok(());
        }
        let (elements, out): (&[u8], _) = match (stored, out) {
            (Values::Bytes(values), Values::Bytes(out)) => return Ok(out.extend_from(values, range)?),
            (Values::Int64(values), Values::Plain(out)) => (bytemuck::cast_slice(part(values, range)), out),
            (Values::Float32(values), Values::Plain(out)) => (bytemuck::cast_slice(part(values, range)), out),
            _ => unreachable!("`empty_rows` made the values for the feature's kind"),
        };
        out.bytes.try_reserve(elements.len())?;
        out.bytes.extend_from_slice(elements);
        Ok(())
    }

    /// Reserves room in empty values for this many rows. It is only a hint.
    fn make_room(&self, values: &mut Values, rows: usize) {
        let count = self.row_size.saturating_mul(rows);
        // Reuse a buffer. Images are decoded straight into it, and page faults on new memory would take a
        // good part of the time.
        if let (Values::Plain(buffer), Some(Conversion::Items { .. })) = (&mut *values, &self.conversion)
            && let Ok(mut recycled) = Buffer::recycled(count)
        {
            recycled.bytes.clear();
            *buffer = recycled;
            return;
        }
        values.reserve(count.min(MAX_RESERVED_VALUES));
    }

    /// Converts `range` of `stored`, which is of the feature's kind, and appends the result to `out`.
    pub(super) fn convert(
        &self,
        conversion: &Conversion,
        stored: &Values,
        range: Range<usize>,
        decoding: &mut Decoding,
        out: &mut Values,
    ) -> Result<()> {
        match (conversion, stored, out) {
            (Conversion::Integers(target), Values::Int64(values), Values::Plain(out)) => {
                target.append(part(values, range), &mut out.bytes)
            }
            (Conversion::Floats(target), Values::Float32(values), Values::Plain(out)) => {
                target.append(part(values, range), &mut out.bytes)
            }
            (Conversion::Decode(encoding), Values::Bytes(values), out) => {
                let mut decoder = ArrayDecoder::new(self.dtype, &self.shape, self.sequence, decoding);
                range
                    .into_iter()
                    .try_for_each(|position| decoder.append(*encoding, values.get(position), out))
            }
            (Conversion::Items { decoder, count, .. }, Values::Bytes(values), out) => {
                let found = range.len() as u64;
                let needed = count.unwrap_or(found);
                ensure!(
                    found == needed,
                    InvalidArgument,
                    "it has {found} values, but its shape needs {needed}"
                );
                let decoded = range
                    .into_iter()
                    .try_for_each(|position| decoder.append(values.get(position), decoding, out));
                if self.is_described { decoded.map_err(as_damage) } else { decoded }
            }
            _ => unreachable!("`new` chose the kind and the column for the conversion"),
        }
    }
}

#[inline]
fn part<T>(values: &[T], range: Range<usize>) -> &[T] {
    values.get(range).unwrap_or_else(|| unreachable!("the range is within the values"))
}

fn saturating_product(dims: &[u64]) -> u64 {
    dims.iter().fold(1, |product, &dim| product.saturating_mul(dim))
}

fn stored_as(dtype: DType, encoding: Option<Encoding>) -> Result<(Kind, Option<Conversion>)> {
    if let Some(encoding) = encoding {
        ensure!(!matches!(encoding, Encoding::Image), InvalidArgument, "an image needs a height and a width");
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
