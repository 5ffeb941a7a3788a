//! Varints: seven bits a byte, lowest first, with the top bit set on every byte but the last.

pub const MAX_LEN: usize = 10;
const TOP_BITS: u64 = 0x8080_8080_8080_8080;

/// Takes one varint off the front of `bytes`.
#[inline]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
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

#[inline]
pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn len(value: u64) -> u64 {
    u64::from(((value | 1).ilog2() * 9 + 73) / 64)
}

/// How many varints end in `bytes`.
#[inline]
pub fn count(bytes: &[u8]) -> usize {
    // Sums that fit a byte let the compiler use the widest vectors.
    bytes.chunks(224).map(|run| usize::from(run.iter().map(|byte| !byte >> 7).sum::<u8>())).sum()
}

/// Fills `out` with the varints that make up `bytes`. Fails unless there are exactly that many.
///
/// Lengths in real data are too mixed to predict, so nothing branches on them: the ends of all the
/// varints in 64 bytes are found at once, and each is then decoded from one 8-byte load.
#[inline]
pub fn decode_into<T>(mut bytes: &[u8], out: &mut [T], convert: impl Fn(u64) -> T) -> Option<()> {
    let mut slots = out.iter_mut();
    while let Some(window) = bytes.first_chunk::<72>() {
        let mut ends = 0;
        for (index, word) in window.as_chunks::<8>().0.iter().take(8).enumerate() {
            let tops = (!u64::from_le_bytes(*word) & TOP_BITS) >> 7;
            ends |= (tops.wrapping_mul(0x0102_0408_1020_4080) >> 56) << (8 * index);
        }
        if ends == 0 {
            return None;
        }
        let mut start = 0;
        while ends != 0 {
            let end = ends.trailing_zeros() as usize + 1;
            let mut rest = window.get(start & 63..)?;
            let value = if end - start <= 8 {
                let word = u64::from_le_bytes(*rest.first_chunk()?);
                squeeze(word & (u64::MAX >> (64 - 8 * (end - start))))
            } else {
                take(&mut rest)?
            };
            *slots.next()? = convert(value);
            (start, ends) = (end, ends & (ends - 1));
        }
        bytes = bytes.get(start..)?;
    }
    for slot in slots {
        *slot = convert(take(&mut bytes)?);
    }
    bytes.is_empty().then_some(())
}

/// Appends `values`, whose varints take `encoded_len` bytes. Fails if they do not.
#[inline]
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
#[inline]
fn squeeze(word: u64) -> u64 {
    let pairs = (word & 0x007f_007f_007f_007f) | (word & 0x7f00_7f00_7f00_7f00) >> 1;
    let quads = (pairs & 0x0000_3fff_0000_3fff) | (pairs & 0x3fff_0000_3fff_0000) >> 2;
    (quads & 0x0fff_ffff) | (quads >> 32) << 28
}

/// The reverse of `squeeze`, for the low 56 bits.
#[inline]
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
            let values: Vec<u64> = (0..size).map(|_| random.u64(..) >> random.u32(..64)).collect();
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
