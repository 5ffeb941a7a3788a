//! Writes one V1 file, from all its items at once: the listing comes first, and keys must ascend.

use std::collections::HashMap;
use std::ops::Range;

use prost::Message;

use super::{SAVED_SLICE, SLICE_VALUES};
use crate::codec::values;
use crate::encoding::wire;
use crate::formats::{Item, slices};
use crate::io::{Output, Visitor};
use crate::proto::{self, slice_file_header};
use crate::runtime::parallel::{self, chunks};
use crate::store::publish::Staged;
use crate::table::{BLOCK_BYTES, TableBuilder};
use crate::tensor::{DType, Region, Storage, shape_to_proto};
use crate::{Context, Result};

/// TensorFlow refuses a slice whose estimated message is larger.
const MAX_MESSAGE_BYTES: u64 = 1 << 31;
/// Bytes of elements that one thread encodes at a time.
const PART_BYTES: u64 = 1 << 20;

/// TensorFlow's estimate of an element's encoded size, for the dtypes that it restores from V1.
fn element_estimate(dtype: DType) -> Option<u64> {
    match dtype.name() {
        "float32" | "float64" | "complex64" | "complex128" | "bool" => Some(dtype.size()),
        "uint8" | "quint8" => Some(2),
        "uint16" | "float16" => Some(3),
        "int8" | "int16" | "int32" | "int64" | "qint8" | "qint32" | "uint32" | "uint64" | "string" => {
            Some(10)
        }
        _ => None,
    }
}

/// One stored slice: all of an item, or consecutive elements of one that is over the bound.
struct Cut<'a> {
    item: &'a Item<'a>,
    region: Region,
    elements: Range<u64>,
}

pub fn check(item: &Item, tf_exact: bool) -> Result<()> {
    let dtype = item.dtype;
    // TensorFlow restores these two, but cannot save them.
    let is_held =
        element_estimate(dtype).is_some() && !(tf_exact && matches!(dtype.name(), "uint32" | "uint64"));
    ensure!(is_held, InvalidArgument, "a V1 checkpoint cannot hold dtype {dtype}");
    let cuts = Cut::all(item)?;
    ensure!(
        !tf_exact || cuts.len() == 1,
        InvalidArgument,
        "it is over V1's bound of 2 GiB a slice, and tf_exact=True forbids cutting it"
    );
    Ok(())
}

pub fn write(mut output: Output, items: &[Item]) -> Result<Staged> {
    let (mut tensors, mut positions, mut keyed) = (Vec::new(), HashMap::new(), Vec::new());
    for item in items {
        let position = *positions.entry(&item.name).or_insert_with(|| {
            let (name, shape) = (item.name.clone(), Some(shape_to_proto(&item.shape)));
            tensors.push(slice_file_header::Tensor {
                name,
                shape,
                dtype: item.dtype.number(),
                slices: Vec::new(),
            });
            tensors.len() - 1
        });
        let cuts = Cut::all(item)?;
        if let Some(tensor) = tensors.get_mut(position) {
            tensor.slices.extend(cuts.iter().map(Cut::slice));
        }
        keyed.extend(cuts.into_iter().map(|cut| (slices::key(item.name.as_bytes(), &cut.slice()), cut)));
    }
    keyed.sort_by(|a, b| a.0.cmp(&b.0));

    output.reserve(items.iter().filter(|item| !values::is_varint(item.dtype)).map(Item::size).sum());
    let mut table = TableBuilder::new(output);
    let listing = slice_file_header::Listing { tensors, versions: Some(slices::versions()) };
    table.add(b"", &proto::SliceFileHeader { listing: Some(listing) }.encode_to_vec())?;
    for (key, cut) in keyed {
        cut.write(&key, &mut table).in_tensor(&cut.item.name)?;
    }
    table.finish()
}

impl<'a> Cut<'a> {
    /// Halves an item until each part is within the bound.
    fn all(item: &'a Item) -> Result<Vec<Self>> {
        let mut cuts = Vec::new();
        let mut pending =
            vec![Self { item, region: item.region.clone(), elements: 0..item.region.elements() }];
        while let Some(cut) = pending.pop() {
            if cut.estimate() <= MAX_MESSAGE_BYTES {
                cuts.push(cut);
                continue;
            }
            let too_long = || err!(InvalidArgument, "a V1 checkpoint cannot hold a string of 2 GiB");
            let [first, second] = cut.region.halves().ok_or_else(too_long)?;
            let middle = cut.elements.start + first.elements();
            pending.push(Self { item, region: second, elements: middle..cut.elements.end });
            pending.push(Self { item, region: first, elements: cut.elements.start..middle });
        }
        Ok(cuts)
    }

    fn slice(&self) -> proto::Slice {
        slices::to_proto(&self.region, &self.item.shape)
    }

    /// The fields that say which slice this is.
    fn label(&self) -> Vec<u8> {
        [wire::field(1, self.item.name.as_bytes()), wire::field(2, &self.slice().encode_to_vec())].concat()
    }

    fn byte_range(&self, elements: &Range<u64>) -> Range<u64> {
        self.item.offset(elements.start)..self.item.offset(elements.end)
    }

    fn estimate(&self) -> u64 {
        let Range { start, end } = self.byte_range(&self.elements);
        let text = if self.item.dtype == DType::STRING { end - start } else { 0 };
        let elements = self.region.elements().saturating_mul(element_estimate(self.item.dtype).unwrap_or(0));
        elements.saturating_add(self.label().len() as u64 + 1024 + text)
    }

    fn write(&self, key: &[u8], table: &mut TableBuilder) -> Result<()> {
        let parts = self.parts()?;
        let len: u64 = parts.iter().map(|(_, len)| len).sum();
        let mut packed = Vec::new();
        if self.item.dtype != DType::STRING && len > 0 {
            wire::put_header(&mut packed, values::field_of(self.item.dtype), len);
        }
        let mut inner = self.label();
        wire::put_header(&mut inner, SLICE_VALUES, packed.len() as u64 + len);
        inner.extend(packed);
        let mut value = Vec::new();
        wire::put_header(&mut value, SAVED_SLICE, inner.len() as u64 + len);
        value.extend(inner);

        if len >= BLOCK_BYTES && matches!(self.item.dtype.storage(), Storage::Plain(_)) {
            let bytes = self.byte_range(&self.elements);
            return table.add_large(key, &value, len, |output| self.item.write_range(bytes, output));
        }
        if len >= BLOCK_BYTES {
            let parts = parts.into_iter().map(|part| (part.clone(), part.1)).collect();
            let encode = |part, scratch: &mut Vec<u8>, visit: Visitor| self.encode(part, scratch, visit);
            return table.add_large(key, &value, len, |output| output.write_parts(parts, encode));
        }
        for part in parts {
            self.encode(part, &mut Vec::new(), &mut |bytes| {
                value.extend_from_slice(bytes);
                Ok(())
            })?;
        }
        table.add(key, &value)
    }

    /// Ranges of elements with their encoded sizes, which the headers before them must state.
    fn parts(&self) -> Result<Vec<(Range<u64>, u64)>> {
        let (item, dtype, bytes) = (self.item, self.item.dtype, self.byte_range(&self.elements));
        let mean_size = (bytes.end - bytes.start).div_ceil(self.region.elements().max(1)).max(1);
        let work = if values::is_varint(dtype) { bytes.end - bytes.start } else { 0 };
        parallel::map(chunks(self.elements.clone(), PART_BYTES / mean_size), work, |elements, _| {
            let bytes = self.byte_range(&elements);
            let mut len = bytes.end - bytes.start;
            if dtype == DType::STRING {
                len = item
                    .lengths(elements.clone())
                    .map(|len| wire::field_len(values::STRING_FIELD, len))
                    .sum();
            } else if values::is_varint(dtype) {
                item.payload.with_bytes(bytes, &mut |plain| {
                    len = values::varints_len(dtype, plain);
                    Ok(())
                })?;
            }
            Ok((elements, len))
        })
    }

    fn encode(
        &self,
        (elements, len): (Range<u64>, u64),
        scratch: &mut Vec<u8>,
        visit: Visitor,
    ) -> Result<()> {
        let dtype = self.item.dtype;
        self.item.payload.with_bytes(self.byte_range(&elements), &mut |mut plain| {
            scratch.clear();
            if dtype == DType::STRING {
                for len in self.item.lengths(elements.clone()) {
                    let string = plain.split_off(..len as usize).unwrap_or_default();
                    wire::put_bytes(scratch, values::STRING_FIELD, string);
                }
            } else if values::is_varint(dtype) {
                values::encode_varints(dtype, plain, len, scratch)?;
            } else {
                return visit(plain);
            }
            visit(scratch)
        })
    }
}
