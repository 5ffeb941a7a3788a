//! Turns one column of a batch into an Arrow array.

use std::collections::HashMap;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::transform::MutableArrayData;
use arrow_data::{ArrayData, ArrayDataBuilder};
use arrow_schema::{ArrowError, DataType, Field};
use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use tensorpack_core::records::{Column, Values};
use tensorpack_core::{ensure, err};

use super::SEQUENCE_KEY;
use super::export::to_arrow;
use crate::call;
use crate::columns::{Form, PAYLOAD_NAME};

/// The Arrow type of a column, derived from its `Form`.
pub struct Layout {
    pub name: String,
    element: DataType,
    /// The size of an element if it is big-endian.
    swapped_size: Option<usize>,
    row_shape: Vec<i32>,
    /// How many lists of varying length lie above the rows.
    levels: usize,
    has_nulls: bool,
    is_marked_as_sequence: bool,
}

impl Layout {
    pub fn of_payloads() -> Self {
        let name = PAYLOAD_NAME.to_owned();
        Self {
            name,
            element: DataType::LargeBinary,
            swapped_size: None,
            row_shape: Vec::new(),
            levels: 0,
            has_nulls: false,
            is_marked_as_sequence: false,
        }
    }

    pub fn of(py: Python, form: &Form) -> call::Result<Self> {
        let name = form.name.clone();
        ensure!(
            !form.has_shaped_arrays,
            Unimplemented,
            "column {name:?} has arrays of unknown sizes, which have no Arrow type here: read it as bytes"
        );
        let descr = form.element.bind(py);
        let element = match (descr.kind(), descr.itemsize()) {
            (b'O', _) => DataType::LargeBinary,
            (b'S', size) => DataType::FixedSizeBinary(size as i32),
            (b'b', 1) => DataType::Boolean,
            (b'i', 1) => DataType::Int8,
            (b'i', 2) => DataType::Int16,
            (b'i', 4) => DataType::Int32,
            (b'i', 8) => DataType::Int64,
            (b'u', 1) => DataType::UInt8,
            (b'u', 2) => DataType::UInt16,
            (b'u', 4) => DataType::UInt32,
            (b'u', 8) => DataType::UInt64,
            (b'f', 2) => DataType::Float16,
            (b'f', 4) => DataType::Float32,
            (b'f', 8) => DataType::Float64,
            _ => {
                return Err(
                    err!(Unimplemented, "column {name:?} is {descr}, which has no Arrow type here").into()
                );
            }
        };
        ensure!(!name.contains('\0'), Unimplemented, "Arrow cannot name a column {name:?}");
        let row_shape = form.row_shape.iter().map(|&dim| i32::try_from(dim).ok()).collect();
        let Some(row_shape) = row_shape else {
            return Err(
                err!(Unimplemented, "column {name:?} has a dimension that is too long for Arrow").into()
            );
        };
        let swapped_size = (descr.is_native_byteorder() == Some(false)).then(|| descr.itemsize());
        Ok(Self {
            name,
            element,
            swapped_size,
            row_shape,
            levels: form.levels - usize::from(form.is_optional),
            has_nulls: form.is_optional,
            is_marked_as_sequence: form.is_optional && form.is_sequence,
        })
    }

    pub fn field(&self) -> Field {
        let mut data_type = self.element.clone();
        for &dim in self.row_shape.iter().rev() {
            data_type = DataType::new_fixed_size_list(data_type, dim, true);
        }
        for _ in 0..self.levels {
            data_type = DataType::new_large_list(data_type, true);
        }
        let field = Field::new(&self.name, data_type, true);
        if !self.is_marked_as_sequence {
            return field;
        }
        field.with_metadata(HashMap::from([(SEQUENCE_KEY.to_owned(), "true".to_owned())]))
    }

    pub fn array(&self, mut column: Column, records: usize) -> Result<ArrayData, ArrowError> {
        let rows = column.rows(records);
        let presence = self.has_nulls.then(|| column.offsets.remove(0));
        let count_above = |dims: &[i32]| dims.iter().fold(rows, |count, &dim| count * dim as usize);
        let mut data = self.elements(column.values)?.len(count_above(&self.row_shape)).build()?;
        for (axis, &dim) in self.row_shape.iter().enumerate().rev() {
            let data_type = DataType::new_fixed_size_list(data.data_type().clone(), dim, true);
            let len = count_above(&self.row_shape[..axis]);
            data = ArrayData::builder(data_type).len(len).add_child_data(data).build()?;
        }
        for offsets in column.offsets.into_iter().rev() {
            let list = ArrayData::builder(DataType::new_large_list(data.data_type().clone(), true));
            data = list
                .len(offsets.len() - 1)
                .add_buffer(Buffer::from_vec(offsets))
                .add_child_data(data)
                .build()?;
        }
        match presence {
            Some(presence) if data.len() < records => with_nulls(data, &presence),
            _ => Ok(data),
        }
    }

    fn elements(&self, values: Values) -> Result<ArrayDataBuilder, ArrowError> {
        let builder = ArrayData::builder(self.element.clone()).align_buffers(true);
        let buffer = match values {
            Values::Int64(values) => Buffer::from_vec(values),
            Values::Float32(values) => Buffer::from_vec(values),
            Values::Bytes(strings) => {
                let (offsets, bytes) = strings.into_joined().map_err(|error| to_arrow(error.into()))?;
                return Ok(builder.buffers(vec![Buffer::from_vec(offsets), Buffer::from_vec(bytes)]));
            }
            Values::Arrays(_) => unreachable!("no layout is made for arrays of unknown sizes"),
            Values::Plain(plain) if self.element == DataType::Boolean => {
                BooleanBuffer::collect_bool(plain.bytes.len(), |index| plain.bytes[index] != 0).into_inner()
            }
            Values::Plain(mut plain) => {
                if let Some(size) = self.swapped_size {
                    plain.bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
                }
                Buffer::from_vec(std::mem::take(&mut plain.bytes))
            }
        };
        Ok(builder.add_buffer(buffer))
    }
}

/// Inserts a null for each record that has no value. `offsets` gives each record one of the `present` values,
/// or none.
fn with_nulls(present: ArrayData, offsets: &[i64]) -> Result<ArrayData, ArrowError> {
    if !matches!(present.data_type(), DataType::LargeList(_) | DataType::LargeBinary) {
        return copy_with_nulls(&present, offsets);
    }
    // A null list or string takes no values, so they stay where they are. Only their offsets are repeated.
    let records = offsets.len() - 1;
    let has_value = BooleanBuffer::collect_bool(records, |record| offsets[record + 1] > offsets[record]);
    let starts: &[i64] = present.buffer(0);
    let repeated: Vec<i64> = offsets.iter().map(|&position| starts[position as usize]).collect();
    let mut buffers = present.buffers().to_vec();
    buffers[0] = Buffer::from_vec(repeated);
    present.into_builder().len(records).buffers(buffers).nulls(Some(has_value.into())).build()
}

/// Like `with_nulls`, for values of a fixed size, each null of which takes the room of a value.
fn copy_with_nulls(present: &ArrayData, offsets: &[i64]) -> Result<ArrayData, ArrowError> {
    let records = offsets.len() - 1;
    let has_value = |record: usize| offsets[record + 1] > offsets[record];
    let mut spread = MutableArrayData::new(vec![present], true, records);
    let mut start = 0;
    while start < records {
        let end = (start..records).find(|&record| has_value(record) != has_value(start)).unwrap_or(records);
        if has_value(start) {
            spread.try_extend(0, offsets[start] as usize, offsets[end] as usize)?;
        } else {
            spread.try_extend_nulls(end - start)?;
        }
        start = end;
    }
    Ok(spread.freeze())
}
