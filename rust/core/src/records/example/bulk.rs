//! Decodes the lists of one column for a whole block at once.
//!
//! Most lists have few values, and their number differs from row to row. A loop over one row's values would
//! therefore mispredict its end nearly every time. So one long loop decodes the lists of all the rows.
//!
//! Everything here returns `None` for a list that is malformed or unusual, or if memory runs out. The caller then
//! takes the rows one at a time, which finds the row and the cause.

use super::block_column::Lists;
use super::feature;
use super::layout::ITEM;
use super::row_set::{MAX_ROWS, PerRow};
use crate::encoding::wire::{self, Value};
use crate::records::batch::Values;
use crate::records::strings::Strings;
use crate::runtime::simd;

/// The loops here read this many bytes at a time.
const STEP_BYTES: usize = 32;

/// Decodes any column of a block. Its buffers are used again for the next one.
#[derive(Default)]
pub struct BulkDecoder {
    /// A block's strings end to end, without their headers.
    string_bytes: Vec<u8>,
    string_ends: Vec<usize>,
}

impl BulkDecoder {
    /// Appends the values of `lists` to `out`, which is of their kind, and returns how many each row has. After
    /// a failure, `out` may have some of them.
    #[inline(always)]
    pub fn decode(&mut self, lists: Lists, out: &mut Values) -> Option<PerRow> {
        let counts = match out {
            Values::Bytes(strings) => return self.decode_strings(lists, strings),
            Values::Int64(_) => count_integers(lists)?,
            Values::Float32(_) => count_floats(lists)?,
            _ => unreachable!("the values are of a kind that Examples store"),
        };
        feature::append_item(Value::Bytes(lists.bytes), None, out).ok()?;
        Some(counts)
    }

    #[inline(always)]
    fn decode_strings(&mut self, lists: Lists, out: &mut Strings) -> Option<PerRow> {
        // Where each list that is not empty ends.
        let mut list_ends = [0; MAX_ROWS];
        let mut list_count = 0;
        let mut end = 0;
        for row in lists.rows {
            let len = usize::from(*lists.lens.get(row)?);
            end += len;
            *list_ends.get_mut(list_count)? = end;
            list_count += usize::from(len > 0);
        }
        let totals = self.split_strings(lists.padded, list_ends.get(..list_count)?)?;
        out.extend_joined(&self.string_bytes, self.string_ends.get(..*totals.get(list_count)?)?).ok()?;

        let mut counts = [0; MAX_ROWS];
        let mut list = 0;
        for row in lists.rows {
            let earlier = *totals.get(list)?;
            list += usize::from(*lists.lens.get(row)? > 0);
            *counts.get_mut(row)? = (*totals.get(list)? - earlier) as u16;
        }
        Some(counts)
    }

    /// Fills `string_bytes` and `string_ends`. Item n of the result is the number of strings in the first n lists.
    /// Fails if a list ends within a string.
    #[inline(never)]
    fn split_strings(&mut self, padded: &[u8], list_ends: &[usize]) -> Option<[usize; MAX_ROWS + 1]> {
        let string_bytes = at_least(&mut self.string_bytes, padded.len())?;
        // Each string takes at least the two bytes of its header.
        let string_ends = at_least(&mut self.string_ends, padded.len() / 2)?;
        let mut totals = [0; _];
        let mut list = 0;
        let mut count = 0;
        let mut read = 0;
        let mut written = 0;
        while let Some(&list_end) = list_ends.get(list) {
            let field = padded.get(read..)?;
            let target = string_bytes.get_mut(written..)?;
            let [tag, len, start @ ..] = field.first_chunk::<{ 2 + STEP_BYTES }>()?;
            let (field_len, string_len) = if *tag == wire::tag(ITEM) && usize::from(*len) <= STEP_BYTES {
                *target.first_chunk_mut()? = *start;
                (2 + usize::from(*len), usize::from(*len))
            } else {
                copy_any_string(field, target)?
            };
            read += field_len;
            written += string_len;
            if read > list_end {
                return None;
            }
            *string_ends.get_mut(count)? = written;
            count += 1;
            *totals.get_mut(list + 1)? = count;
            // This is arithmetic and not a branch, which could not be predicted.
            list += usize::from(read == list_end);
        }
        Some(totals)
    }
}

/// Copies the string in the first of `fields`. Returns the size of that field, and that of the string.
#[cold]
fn copy_any_string(fields: &[u8], target: &mut [u8]) -> Option<(usize, usize)> {
    let (string, later) = wire::split_first(fields, ITEM)?;
    target.get_mut(..string.len())?.copy_from_slice(string);
    Some((fields.len() - later.len(), string.len()))
}

/// Grows a buffer to `len` items, unless it has that many.
#[inline]
fn at_least<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> Option<&mut [T]> {
    if buffer.len() < len {
        buffer.try_reserve(len - buffer.len()).ok()?;
        buffer.resize(len, T::default());
    }
    Some(buffer)
}

/// Fails if a list ends within a float.
#[inline(always)]
fn count_floats(lists: Lists) -> Option<PerRow> {
    let mut counts = *lists.lens;
    let mut remainders = 0;
    for count in &mut counts {
        remainders |= *count % 4;
        *count /= 4;
    }
    (remainders == 0).then_some(counts)
}

/// Fails if a list ends within a varint.
#[inline(always)]
fn count_integers(lists: Lists) -> Option<PerRow> {
    let mut counts = [0; MAX_ROWS];
    let mut rest = lists.padded;
    for row in lists.rows {
        let mut len = usize::from(*lists.lens.get(row)?);
        if len == 0 {
            continue;
        }
        let mut count = 0;
        while len > STEP_BYTES {
            let step;
            (step, rest) = rest.split_first_chunk()?;
            count += simd::top_bits(step).count_zeros();
            len -= STEP_BYTES;
        }
        // This has a bit for each byte that ends a varint. The highest is that of the list's last byte.
        let ends = !simd::top_bits(rest.first_chunk()?) << (STEP_BYTES - len);
        if ends >> (STEP_BYTES - 1) == 0 {
            return None;
        }
        *counts.get_mut(row)? = (count + ends.count_ones()) as u16;
        rest = rest.get(len..)?;
    }
    Some(counts)
}
