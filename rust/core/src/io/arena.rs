//! Memory for many large results at once.
//!
//! Allocated one by one, each would start and end in small pages, whose faults take longer than all
//! the copying. Laid end to end in one mapping, they are huge pages throughout.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

/// The largest base page of any supported system, so that no two plots share one.
const PAGE: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;

pub struct Arena {
    mapping: Arc<MmapRaw>,
    used: usize,
}

/// A part of an arena that nothing else refers to. Dropping it gives its pages back at once.
pub struct Plot {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    /// Smaller results are left to the allocator.
    const MIN_PLOT_BYTES: usize = 1 << 20;
    /// Below this, the allocator is likely to have used pages at hand, which beat any new ones.
    const MIN_BYTES: usize = 32 << 20;

    /// Room for those of `sizes` that are large, if that pays off on this system.
    pub fn for_sizes(sizes: impl Iterator<Item = usize>) -> Option<Self> {
        let mut large = sizes.filter(|&size| size >= Self::MIN_PLOT_BYTES);
        let (count, bytes) = large.try_fold((0, 0usize), |(count, bytes), size| {
            Some((count + 1, bytes.checked_add(size.checked_next_multiple_of(PAGE)?)?))
        })?;
        if count < 2 || bytes < Self::MIN_BYTES || !cfg!(target_os = "linux") {
            return None;
        }
        let mut mapping = MmapOptions::new().len(bytes.checked_add(HUGE_PAGE)?).map_anon().ok()?;
        super::sys::advise_huge_pages(&mut mapping);
        let used = mapping.as_ptr().align_offset(HUGE_PAGE);
        Some(Self { mapping: Arc::new(mapping.into()), used })
    }

    /// The next `size` bytes, if that is large and they are left.
    pub fn take(&mut self, size: usize) -> Option<Plot> {
        let (start, end) = (self.used, self.used.checked_add(size.checked_next_multiple_of(PAGE)?)?);
        (size >= Self::MIN_PLOT_BYTES && end <= self.mapping.len()).then(|| {
            self.used = end;
            Plot { mapping: self.mapping.clone(), range: start..start + size }
        })
    }
}

impl Plot {
    /// Its start and length. It is writable for as long as the plot lives.
    pub fn span(&self) -> (*mut u8, usize) {
        (self.mapping.as_mut_ptr().wrapping_add(self.range.start), self.range.len())
    }
}

#[cfg(unix)]
impl Drop for Plot {
    fn drop(&mut self) {
        let (advice, len) = (memmap2::UncheckedAdvice::DontNeed, self.range.len().next_multiple_of(PAGE));
        // SAFETY: this zeroes whole pages that belong to this plot alone, whose life ends here.
        let _ = unsafe { self.mapping.unchecked_advise_range(advice, self.range.start, len) };
    }
}
