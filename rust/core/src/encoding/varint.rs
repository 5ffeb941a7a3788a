//! Varints: seven bits a byte, lowest first, with the top bit set on every byte but the last.

use crate::runtime::simd;

pub const MAX_LEN: usize = 10;
const TOP_BITS: u64 = 0x8080_8080_8080_8080;
/// Bytes that `decode_into` looks at in one step.
const STRETCH: usize = 64;

/// `STRETCH` bytes, and eight more so that a whole word can be loaded at any of them.
type Stretch = [u8; STRETCH + 8];

/// Takes one varint off the front of `bytes`.
#[inline(always)]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    // Nearly all tags and lengths take one or two bytes.
    let (value, rest) = match **bytes {
        [only @ ..0x80, ref rest @ ..] => (u64::from(only), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => return take_long(bytes),
    };
    *bytes = rest;
    Some(value)
}

fn take_long(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for (position, &byte) in bytes.iter().take(MAX_LEN).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * position);
        if byte < 0x80 {
            *bytes = bytes.get(position + 1..)?;
            return Some(value);
        }
    }
    None
}

#[inline(always)]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The bytes that `value` takes as a varint.
#[inline(always)]
pub fn len(value: u64) -> u64 {
    let highest_bit = (value | 1).ilog2();
    // Equal to `highest_bit / 7 + 1` for bits 0 to 63, without the division.
    u64::from((highest_bit * 9 + 73) / 64)
}

/// How many varints end in `bytes`.
#[inline(always)]
pub fn count(bytes: &[u8]) -> usize {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut count = 0;
    // Plain loops, because an iterator's methods may not be inlined into `with_wide_vectors`.
    for word in words {
        let ends = !u64::from_le_bytes(*word) & TOP_BITS;
        count += ends.count_ones() as usize;
    }
    for byte in rest {
        count += usize::from(*byte < 0x80);
    }
    count
}

/// How many varints make up `bytes`. Fails if one is too long or cut short.
#[inline]
pub fn count_valid(bytes: &[u8]) -> Option<usize> {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut count = 0;
    // The bytes so far of a varint that has not ended.
    let mut pending = 0;
    for word in words {
        let ends = !u64::from_le_bytes(*word) & TOP_BITS;
        pending += ends.trailing_zeros() as usize / 8;
        if pending >= MAX_LEN {
            return None;
        }
        if ends != 0 {
            pending = ends.leading_zeros() as usize / 8;
        }
        count += count_top_bits(ends);
    }
    for &byte in rest {
        pending = if byte < 0x80 { 0 } else { pending + 1 };
        if pending >= MAX_LEN {
            return None;
        }
        count += usize::from(byte < 0x80);
    }
    (pending == 0).then_some(count)
}

/// Like `count_valid` of the first `len` bytes of `window`, but with no loop.
#[inline(always)]
pub fn count_valid_in(window: &[u8; 16], len: usize) -> Option<usize> {
    let bytes = window.get(..len)?;
    let own_bytes = u128::MAX.checked_shr(128 - 8 * len as u32)?;
    let ends = !u128::from_le_bytes(*window) & own_bytes;
    let count = count_top_bits(ends as u64 & TOP_BITS) + count_top_bits((ends >> 64) as u64 & TOP_BITS);
    // Every varint takes at least one byte, so none is longer than `len - count + 1`.
    let is_valid = *bytes.last()? < 0x80 && len - count < MAX_LEN;
    if is_valid { Some(count) } else { count_valid(bytes) }
}

/// Counts the set bits of a word that is masked with `TOP_BITS`. The multiplication sums them in the
/// highest byte.
#[inline(always)]
fn count_top_bits(word: u64) -> usize {
    ((word >> 7).wrapping_mul(0x0101_0101_0101_0101) >> 56) as usize
}

/// Fills `out` with the varints that make up `bytes`. Fails unless there are exactly that many.
///
/// Lengths in real data are too mixed to predict, so nothing branches on them: the ends of all the
/// varints in 64 bytes are found at once, and each is then decoded from one load.
#[inline(always)]
pub fn decode_into<T>(mut bytes: &[u8], mut out: &mut [T], convert: impl Fn(u64) -> T) -> Option<()> {
    let mut padded_tail = [0; STRETCH + 8];
    let mut words = [0; STRETCH];
    while bytes.len() > 8 {
        let stretch = match bytes.first_chunk() {
            Some(stretch) => stretch,
            None => {
                padded_tail.get_mut(..bytes.len())?.copy_from_slice(bytes);
                &padded_tail
            }
        };
        // Each of these masks has one bit for each byte of the stretch.
        let present = u64::MAX >> STRETCH.saturating_sub(bytes.len());
        let ends = ends_in(stretch) & present;
        let continues = !ends & present;

        let slots = out.split_off_mut(..ends.count_ones() as usize)?;
        if slots.is_empty() {
            return None;
        }
        let all_fit_four_bytes = continues & continues >> 1 & continues >> 2 & continues >> 3 == 0;
        if all_fit_four_bytes {
            load_words(stretch, ends, &mut words);
            for (slot, &word) in slots.iter_mut().zip(&words) {
                *slot = convert(decode_word(word).into());
            }
        } else {
            decode_long(stretch, ends, slots, &convert)?;
        }
        let consumed = STRETCH - ends.leading_zeros() as usize;
        bytes = bytes.get(consumed..)?;
    }
    for slot in out {
        *slot = convert(take(&mut bytes)?);
    }
    bytes.is_empty().then_some(())
}

/// A bit for each of the first 64 bytes, set where a varint ends.
#[inline(always)]
fn ends_in(stretch: &Stretch) -> u64 {
    let mut ends = 0;
    for (index, half) in stretch.as_chunks().0.iter().enumerate() {
        ends |= u64::from(!simd::top_bits(half)) << (32 * index);
    }
    ends
}

/// Loads the four bytes at the start of each varint. It loads whole groups of eight words, even past the
/// last varint, which makes the loop predictable.
#[inline(always)]
fn load_words(stretch: &Stretch, ends: u64, words: &mut [u32; STRETCH]) {
    let mut starts = ends << 1 | 1;
    let used_groups = (ends.count_ones() as usize).div_ceil(8);
    let (groups, _) = words.as_chunks_mut::<8>();
    for group in groups.iter_mut().take(used_groups) {
        for word in group {
            let start = starts.trailing_zeros() as usize;
            *word = match stretch.get(start..).and_then(<[u8]>::first_chunk) {
                Some(bytes) => u32::from_le_bytes(*bytes),
                None => 0,
            };
            // Clears the lowest set bit.
            starts &= starts.wrapping_sub(1);
        }
    }
}

/// The varint at the start of `word`. This has no branch or table, so a loop over it vectorizes.
#[inline(always)]
pub(super) fn decode_word(word: u32) -> u32 {
    let ends = !word & 0x8080_8080;
    let up_to_first_end = ends ^ ends.wrapping_sub(1);
    let own = word & up_to_first_end;
    let pairs = (own & 0x007f_007f) | (own & 0x7f00_7f00) >> 1;
    (pairs & 0x3fff) | (pairs & 0x3fff_0000) >> 2
}

/// Decodes the varints of a stretch one at a time, for when some take more than four bytes.
#[inline(always)]
fn decode_long<T>(
    stretch: &Stretch,
    mut ends: u64,
    slots: &mut [T],
    convert: impl Fn(u64) -> T,
) -> Option<()> {
    let mut start = 0;
    for slot in slots {
        let end = ends.trailing_zeros() as usize + 1;
        let len = end - start;
        // `start` is below 64. The mask tells the compiler so, which saves the bounds checks.
        let mut rest = stretch.get(start & 63..)?;
        let value = if len <= 8 {
            let word = u64::from_le_bytes(*rest.first_chunk()?);
            let own_bytes = u64::MAX >> (64 - 8 * len);
            squeeze(word & own_bytes)
        } else {
            take(&mut rest)?
        };
        *slot = convert(value);
        start = end;
        // Clears the lowest set bit.
        ends &= ends - 1;
    }
    Some(())
}

/// Appends `values`, whose varints take `encoded_len` bytes. Fails if they do not.
#[inline(always)]
pub fn encode_all(values: impl Iterator<Item = u64>, encoded_len: usize, out: &mut Vec<u8>) -> Option<()> {
    let mut at = out.len();
    let end = at + encoded_len;
    // Each value is stored as `MAX_LEN` bytes, and the next value overwrites the surplus.
    out.resize(end + 16, 0);
    for value in values {
        let len = len(value) as usize;
        let continuation_bits = if len > 8 { TOP_BITS } else { (TOP_BITS >> 8) >> (64 - 8 * len) };
        let last_two_bytes = (value >> 56) as u16 | ((value >> 63) as u16) << 8;
        let slot = out.get_mut(at..)?.first_chunk_mut::<MAX_LEN>()?;
        let (first, last) = slot.split_at_mut(8);
        first.copy_from_slice(&(spread(value) | continuation_bits).to_le_bytes());
        last.copy_from_slice(&last_two_bytes.to_le_bytes());
        at += len;
    }
    out.truncate(end);
    (at == end).then_some(())
}

/// Joins the low seven bits of each byte.
#[inline(always)]
fn squeeze(word: u64) -> u64 {
    let pairs = (word & 0x007f_007f_007f_007f) | (word & 0x7f00_7f00_7f00_7f00) >> 1;
    let quads = (pairs & 0x0000_3fff_0000_3fff) | (pairs & 0x3fff_0000_3fff_0000) >> 2;
    (quads & 0x0fff_ffff) | (quads >> 32) << 28
}

/// The reverse of `squeeze`, for the low 56 bits.
#[inline(always)]
fn spread(value: u64) -> u64 {
    let quads = (value & 0x0fff_ffff) | (value >> 28 & 0x0fff_ffff) << 32;
    let pairs = (quads & 0x0000_3fff_0000_3fff) | (quads & 0x0fff_c000_0fff_c000) << 2;
    (pairs & 0x007f_007f_007f_007f) | (pairs & 0x3f80_3f80_3f80_3f80) << 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bulk_coding_agrees_with_one_at_a_time() {
        let mut random = fastrand::Rng::with_seed(2);
        for size in 0..300 {
            let values: Vec<u64> = (0..size).map(|_| random.u64(..) >> random.u32(size % 64..64)).collect();
            let mut expected = Vec::new();
            for &value in &values {
                put(&mut expected, value);
            }
            let mut bulk = Vec::new();
            let total: u64 = values.iter().map(|&value| len(value)).sum();
            encode_all(values.iter().copied(), total as usize, &mut bulk).unwrap();
            assert_eq!(bulk, expected);

            let mut decoded = vec![0; count(&bulk)];
            decode_into(&bulk, &mut decoded, |value| value).unwrap();
            assert_eq!(decoded, values);
        }
    }

    #[test]
    fn quick_counting_agrees_with_take() {
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..20_000 {
            let byte = |_| random.u8(..0x80) | u8::from(random.u8(..round as u8 % 12 + 1) > 0) << 7;
            let bytes: [u8; 40] = std::array::from_fn(byte);
            let len = random.usize(1..=40);
            let mut rest = &bytes[..len];
            let count = std::iter::from_fn(|| take(&mut rest)).count();
            let expected = rest.is_empty().then_some(count);
            assert_eq!(count_valid(&bytes[..len]), expected);
            if len <= 16 {
                assert_eq!(count_valid_in(bytes.first_chunk().unwrap(), len), expected);
            }
        }
    }

    #[test]
    fn overlong_cut_and_surplus_varints_are_refused() {
        assert_eq!(take(&mut &[0x80; 11][..]), None);
        assert_eq!(decode_into(&[0x80; 100], &mut [0; 0], |value| value), None);
        assert_eq!(decode_into(&[1, 0x80], &mut [0; 1], |value| value), None);
        assert_eq!(decode_into(&[1; 100], &mut [0; 10], |value| value), None);
    }
}
