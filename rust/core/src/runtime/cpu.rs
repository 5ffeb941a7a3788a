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
    let _ = byte;
}

/// Runs `work`, as compiled for AVX2 if the processor has it. That reaches only what is inlined into it.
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

    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
    let (first, rest) = source.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(first);
    tail.copy_from_slice(last);
    // SAFETY: SSE2 is part of x86-64, and each store is through an aligned, exclusive reference. The
    // fence orders these stores before any later access to the bytes, as the intrinsic requires.
    unsafe {
        for (vector, bytes) in vectors.iter_mut().zip(middle.as_chunks::<16>().0) {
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
        for (start, len) in (0..17).flat_map(|start| [0, 5, 16, 99].map(|len| (start, len))) {
            let mut target = [0; 120];
            super::copy_past_cache(&source[..len], &mut target[start..start + len]);
            assert_eq!(target[..], [&vec![0; start], &source[..len], &vec![0; 120 - start - len]].concat());
        }
    }
}
