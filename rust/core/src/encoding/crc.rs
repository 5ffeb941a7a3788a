//! CRC32C, and the masked form in which TensorFlow stores it.
//!
//! crc-fast picks its instructions at run time. It measured faster than the crc32c crate on 8 bytes
//! (1.4x) and on 1 MiB (2.6x).

use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};

use crate::{Cause, Result};

#[inline]
pub fn of(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC of what `crc` covers followed by `bytes`.
#[inline]
pub fn extend(crc: u32, bytes: &[u8]) -> u32 {
    if crc == 0 {
        return of(bytes);
    }
    let mut digest = Digest::new_with_init_state(Crc32Iscsi, u64::from(!crc));
    digest.update(bytes);
    digest.finalize() as u32
}

/// The CRC of two runs of bytes joined, from the CRC of each: the first times x^(8 * len), plus the second.
///
/// crc-fast's own builds its table on every call, which costs as much as checksumming 400 kB.
pub fn combine(first: u32, second: u32, second_len: u64) -> u32 {
    /// x^(8 * 2^n)
    const POWERS: [u32; 64] = {
        let mut powers = [0; 64];
        let mut power = 1 << (31 - 8);
        let mut rest: &mut [u32] = &mut powers;
        while let [slot, later @ ..] = rest {
            (*slot, power, rest) = (power, multiply(power, power), later);
        }
        powers
    };
    if first == 0 {
        return second;
    }
    let factors = POWERS.iter().enumerate().filter(|(bit, _)| second_len >> bit & 1 == 1);
    factors.fold(first, |product, (_, &power)| multiply(product, power)) ^ second
}

/// The product of two polynomials modulo CRC32C's. The top bit stands for x^0.
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        (a, b) = (a << 1, (b >> 1) ^ (0x82F6_3B78 * (b & 1)));
    }
    product
}

#[inline]
pub fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xA282_EAD8)
}

pub fn unmask(masked: u32) -> u32 {
    masked.wrapping_sub(0xA282_EAD8).rotate_left(15)
}

/// Every checksum comparison goes through here, so that a fuzzer can get past them all.
#[inline]
pub fn matches(masked: u32, crc: u32) -> bool {
    cfg!(fuzzing) || masked == mask(crc)
}

#[inline]
pub fn expect(masked: u32, crc: u32) -> Result<()> {
    if matches(masked, crc) {
        return Ok(());
    }
    let found = mask(crc);
    Err(err!(DataLoss, "checksum mismatch: expected {masked:#010x}, found {found:#010x}")
        .because(Cause::ChecksumMismatch))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_vectors() {
        assert_eq!((of(b"123456789"), mask(of(b"123456789"))), (0xE306_9283, 0xC78A_B0E5));
        assert_eq!(mask(of(b"")), 0xA282_EAD8);
    }

    #[test]
    fn any_split_gives_the_same_crc() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..5000).map(|_| random.u8(..)).collect();
        for at in [0, 1, 7, 255, 256, 4999, 5000] {
            let (head, tail) = bytes.split_at(at);
            assert_eq!(extend(of(head), tail), of(&bytes));
            assert_eq!(combine(of(head), of(tail), tail.len() as u64), of(&bytes));
        }
    }
}
