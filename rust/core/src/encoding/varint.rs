//! Varints: seven bits a byte, lowest first, with the top bit set on every byte but the last.

pub const MAX_LEN: usize = 10;
const TOP_BITS: u64 = 0x8080_8080_8080_8080;
const WINDOW: usize = 64;

/// With room to load a whole word at its last byte.
type Window = [u8; WINDOW + 8];

/// Takes one varint off the front of `bytes`.
#[inline(always)]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    // Nearly all tags and lengths.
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

#[inline(always)]
pub fn len(value: u64) -> u64 {
    u64::from(((value | 1).ilog2() * 9 + 73) / 64)
}

/// How many varints end in `bytes`.
#[inline(always)]
pub fn count(bytes: &[u8]) -> usize {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut count = 0;
    // Plain loops, because an iterator's methods may stay outside `with_wide_vectors`.
    for word in words {
        count += (!u64::from_le_bytes(*word) & TOP_BITS).count_ones() as usize;
    }
    for byte in rest {
        count += usize::from(*byte < 0x80);
    }
    count
}

/// Fills `out` with the varints that make up `bytes`. Fails unless there are exactly that many.
///
/// Lengths in real data are too mixed to predict, so nothing branches on them: the ends of all the
/// varints in 64 bytes are found at once, and each is then decoded from one load.
#[inline(always)]
pub fn decode_into<T>(mut bytes: &[u8], mut out: &mut [T], convert: impl Fn(u64) -> T) -> Option<()> {
    let (mut last, mut words) = ([0; WINDOW + 8], [0; WINDOW]);
    while bytes.len() > 8 {
        let window = match bytes.first_chunk() {
            Some(window) => window,
            None => {
                last.get_mut(..bytes.len())?.copy_from_slice(bytes);
                &last
            }
        };
        let present = u64::MAX >> WINDOW.saturating_sub(bytes.len());
        let ends = ends_in(window) & present;
        let more = !ends & present;
        let slots = out.split_off_mut(..ends.count_ones() as usize).filter(|slots| !slots.is_empty())?;
        if more & more >> 1 & more >> 2 & more >> 3 == 0 {
            load_words(window, ends, &mut words);
            for (slot, &word) in slots.iter_mut().zip(&words) {
                *slot = convert(decode_word(word).into());
            }
        } else {
            decode_long(window, ends, slots, &convert)?;
        }
        bytes = bytes.get(WINDOW - ends.leading_zeros() as usize..)?;
    }
    for slot in out {
        *slot = convert(take(&mut bytes)?);
    }
    bytes.is_empty().then_some(())
}

/// A bit for each of the first 64 bytes, set where a varint ends.
#[inline(always)]
fn ends_in(window: &Window) -> u64 {
    let mut ends = 0;
    for (index, word) in window.as_chunks().0.iter().take(8).enumerate() {
        ends |= ((!u64::from_le_bytes(*word) & TOP_BITS).wrapping_mul(0x0002_0408_1020_4081) >> 56)
            << (8 * index);
    }
    ends
}

/// The four bytes at the start of each varint. Going on to a multiple of eight makes the loop predictable.
#[inline(always)]
fn load_words(window: &Window, ends: u64, words: &mut [u32; WINDOW]) {
    let mut starts = ends << 1 | 1;
    for group in words.as_chunks_mut::<8>().0.iter_mut().take((ends.count_ones() as usize).div_ceil(8)) {
        for word in group {
            let start = window.get(starts.trailing_zeros() as usize..).and_then(<[u8]>::first_chunk);
            (*word, starts) = (start.copied().map_or(0, u32::from_le_bytes), starts & starts.wrapping_sub(1));
        }
    }
}

/// The varint at the start of `word`. This has no branch or table, so a loop over it vectorizes.
#[inline(always)]
fn decode_word(word: u32) -> u32 {
    let ends = !word & 0x8080_8080;
    let own = word & (ends ^ ends.wrapping_sub(1));
    let pairs = (own & 0x007f_007f) | (own & 0x7f00_7f00) >> 1;
    (pairs & 0x3fff) | (pairs & 0x3fff_0000) >> 2
}

#[inline(always)]
fn decode_long<T>(window: &Window, mut ends: u64, slots: &mut [T], convert: impl Fn(u64) -> T) -> Option<()> {
    let mut start = 0;
    for slot in slots {
        let (end, mut rest) = (ends.trailing_zeros() as usize + 1, window.get(start & 63..)?);
        *slot = convert(if end - start <= 8 {
            squeeze(u64::from_le_bytes(*rest.first_chunk()?) & (u64::MAX >> (64 - 8 * (end - start))))
        } else {
            take(&mut rest)?
        });
        (start, ends) = (end, ends & (ends - 1));
    }
    Some(())
}

/// Appends `values`, whose varints take `encoded_len` bytes. Fails if they do not.
#[inline(always)]
pub fn encode_all(values: impl Iterator<Item = u64>, encoded_len: usize, out: &mut Vec<u8>) -> Option<()> {
    let mut at = out.len();
    let end = at + encoded_len;
    out.resize(end + 16, 0);
    for value in values {
        let len = len(value) as usize;
        let more = if len > 8 { TOP_BITS } else { (TOP_BITS >> 8) >> (64 - 8 * len) };
        let high = (value >> 56) as u16 | ((value >> 63) as u16) << 8;
        let slot = out.get_mut(at..)?.first_chunk_mut::<MAX_LEN>()?;
        let (first, last) = slot.split_at_mut(8);
        first.copy_from_slice(&(spread(value) | more).to_le_bytes());
        last.copy_from_slice(&high.to_le_bytes());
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
            let (mut expected, mut bulk) = (Vec::new(), Vec::new());
            values.iter().for_each(|&value| put(&mut expected, value));
            let total: u64 = values.iter().map(|&value| len(value)).sum();
            encode_all(values.iter().copied(), total as usize, &mut bulk).unwrap();
            assert_eq!(bulk, expected);

            let mut decoded = vec![0; count(&bulk)];
            decode_into(&bulk, &mut decoded, |value| value).unwrap();
            assert_eq!(decoded, values);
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
