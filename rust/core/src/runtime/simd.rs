//! Operations on 32 bytes that the compiler does not vectorize by itself.
#![allow(unsafe_code)]

#[cfg(not(target_arch = "x86_64"))]
pub use portable::{dot_product, top_bits};
#[cfg(target_arch = "x86_64")]
pub use sse2::{dot_product, top_bits};

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    /// Gathers the top bit of each byte. The first byte's becomes the lowest bit.
    #[inline(always)]
    pub fn top_bits(bytes: &[u8; 32]) -> u32 {
        let mut bits = 0;
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            let masked = u64::from_le_bytes(*word) & 0x8080_8080_8080_8080;
            // The multiplication gathers the eight top bits into the highest byte.
            let gathered = masked.wrapping_mul(0x0002_0408_1020_4081) >> 56;
            bits |= (gathered as u32) << (8 * index);
        }
        bits
    }

    /// Sums the products of the vectors' items. The sum wraps.
    #[inline(always)]
    pub fn dot_product(first: [i16; 16], second: [i16; 16]) -> i32 {
        let mut sum = 0i32;
        for (one, other) in first.into_iter().zip(second) {
            sum = sum.wrapping_add(i32::from(one) * i32::from(other));
        }
        sum
    }
}

/// The functions of `portable`, with the same results.
#[cfg(target_arch = "x86_64")]
mod sse2 {
    use std::arch::x86_64::{
        __m128i, _mm_add_epi32, _mm_cvtsi128_si32, _mm_madd_epi16, _mm_movemask_epi8, _mm_shuffle_epi32,
    };

    #[inline(always)]
    pub fn top_bits(bytes: &[u8; 32]) -> u32 {
        let [low, high]: [__m128i; 2] = bytemuck::cast(*bytes);
        // SAFETY: SSE2 is part of x86-64.
        unsafe { _mm_movemask_epi8(low) as u32 | (_mm_movemask_epi8(high) as u32) << 16 }
    }

    #[inline(always)]
    pub fn dot_product(first: [i16; 16], second: [i16; 16]) -> i32 {
        let [first_low, first_high]: [__m128i; 2] = bytemuck::cast(first);
        let [second_low, second_high]: [__m128i; 2] = bytemuck::cast(second);
        // SAFETY: SSE2 is part of x86-64.
        unsafe {
            let low = _mm_madd_epi16(first_low, second_low);
            let high = _mm_madd_epi16(first_high, second_high);
            let four_sums = _mm_add_epi32(low, high);
            // Each shuffle moves the upper half of the remaining sums onto the lower half.
            let two_sums = _mm_add_epi32(four_sums, _mm_shuffle_epi32::<0b11_10_11_10>(four_sums));
            let sum = _mm_add_epi32(two_sums, _mm_shuffle_epi32::<0b01_01_01_01>(two_sums));
            _mm_cvtsi128_si32(sum)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_bits_are_gathered_in_order() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..100 {
            let expected = random.u32(..);
            let bytes = std::array::from_fn(|at| random.u8(..0x80) | ((expected >> at) as u8) << 7);
            assert_eq!([top_bits(&bytes), portable::top_bits(&bytes)], [expected; 2]);
        }
    }

    #[test]
    fn a_dot_product_wraps() {
        let mut random = fastrand::Rng::with_seed(6);
        for round in 0..100 {
            let mut vector = || std::array::from_fn(|_| if round == 0 { i16::MIN } else { random.i16(..) });
            let (first, second): ([i16; 16], [i16; 16]) = (vector(), vector());
            let exact: i64 = (0..16).map(|at| i64::from(first[at]) * i64::from(second[at])).sum();
            assert_eq!([dot_product(first, second), portable::dot_product(first, second)], [exact as i32; 2]);
        }
    }
}
