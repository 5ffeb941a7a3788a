//! Instructions that not every processor has.
#![allow(unsafe_code)]

/// Asks the processor to start loading the cache line of `byte`.
#[inline]
pub fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch neither faults nor changes memory.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = byte;
}

/// Like `prefetch`, for the byte at `distance` from the start of `bytes`. It may lie past their end.
#[inline(always)]
pub fn prefetch_at(bytes: &[u8], distance: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`, whatever the address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(bytes.as_ptr().wrapping_add(distance).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (bytes, distance);
}

/// Like `prefetch`, for all of a small value.
#[inline(always)]
pub fn prefetch_value<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..=size_of::<T>().div_ceil(64) {
        let address = std::ptr::from_ref(value).cast::<i8>().wrapping_add(size_of::<T>().min(64 * line));
        // SAFETY: as in `prefetch`, whatever the address.
        unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Runs a copy of `work` that is compiled for AVX2, if the processor has AVX2. Only the code that is
/// inlined into `work` is compiled that way.
#[inline(always)]
pub fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        use std::is_x86_feature_detected as has;
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("popcnt") {
            // SAFETY: the processor has each feature that `wide` enables, as just checked.
            return unsafe { wide(work) };
        }
    }
    work()
}

/// Like `copy_from_slice`, but without first loading the old content of `target` into the cache.
#[cfg(target_arch = "x86_64")]
pub fn copy_past_cache(source: &[u8], target: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    // Streaming stores need aligned vectors. The bytes before and after those are copied as usual.
    let (target_head, target_vectors, target_tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
    let (source_head, rest) = source.split_at(target_head.len());
    let (source_middle, source_tail) = rest.split_at(size_of_val(target_vectors));
    let (source_vectors, _) = source_middle.as_chunks::<16>();
    target_head.copy_from_slice(source_head);
    target_tail.copy_from_slice(source_tail);
    // SAFETY: SSE2 is part of x86-64, and each store is through an aligned, exclusive reference. The
    // fence orders these stores before any later access to the bytes, as the intrinsic requires.
    unsafe {
        for (vector, bytes) in target_vectors.iter_mut().zip(source_vectors) {
            _mm_stream_si128(vector, bytemuck::cast(*bytes));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn copy_past_cache(source: &[u8], target: &mut [u8]) {
    target.copy_from_slice(source);
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_at_any_alignment() {
        let source: Vec<u8> = (1..=99).collect();
        for start in 0..17 {
            for len in [0, 5, 16, 99] {
                let mut expected = [0; 120];
                expected[start..start + len].copy_from_slice(&source[..len]);
                let mut target = [0; 120];
                super::copy_past_cache(&source[..len], &mut target[start..start + len]);
                assert_eq!(target, expected);
            }
        }
    }
}
