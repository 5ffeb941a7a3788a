//! Memory for many large results at once.
//!
//! Allocated one by one, each would start and end in small pages, whose faults take longer than all
//! the copying. Laid end to end in one mapping, they are huge pages throughout.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Range;

use memmap2::MmapMut;

use super::pages::{HUGE_PAGE, advise_huge_pages};

/// The largest base page of any supported system, so that no two allocations share one.
const PAGE: usize = 64 << 10;

pub struct Arena(Pages);

/// A part of an arena that nothing else refers to. Dropping it unmaps it, whatever becomes of the others.
pub struct Allocation {
    pages: Pages,
    len: usize,
}

/// The sole owner of the mapped pages at these addresses.
struct Pages(Range<usize>);

impl Arena {
    /// Smaller results are left to the allocator.
    const MIN_ALLOCATION_BYTES: usize = 1 << 20;
    /// Below this, the allocator is likely to have used pages at hand, which beat any new ones.
    const MIN_BYTES: usize = 32 << 20;

    /// Room for those of `sizes` that are large, if that pays off on this system.
    pub fn for_sizes(sizes: impl Iterator<Item = usize>) -> Option<Self> {
        let large = sizes.filter(|&size| size >= Self::MIN_ALLOCATION_BYTES);
        let mut count = 0;
        let mut bytes = 0usize;
        for size in large {
            count += 1;
            bytes = bytes.checked_add(size.checked_next_multiple_of(PAGE)?)?;
        }
        if count < 2 || bytes < Self::MIN_BYTES || !cfg!(target_os = "linux") {
            return None;
        }
        let mut mapping = ManuallyDrop::new(MmapMut::map_anon(bytes.checked_add(HUGE_PAGE)?).ok()?);
        advise_huge_pages(&mut mapping);
        let start = mapping.as_mut_ptr().expose_provenance();
        let mut pages = Pages(start..start + mapping.len());
        drop(pages.take_front(start.next_multiple_of(HUGE_PAGE) - start));
        Some(Self(pages))
    }

    /// The next `len` bytes, if that is large and they are left.
    pub fn take(&mut self, len: usize) -> Option<Allocation> {
        let rounded = len.checked_next_multiple_of(PAGE).filter(|_| len >= Self::MIN_ALLOCATION_BYTES)?;
        Some(Allocation { pages: self.0.take_front(rounded)?, len })
    }
}

impl Allocation {
    /// Its start and length. It is writable for as long as the allocation lives.
    pub fn span(&self) -> (*mut u8, usize) {
        (std::ptr::with_exposed_provenance_mut(self.pages.0.start), self.len)
    }
}

impl Pages {
    /// `len` must be whole pages.
    fn take_front(&mut self, len: usize) -> Option<Self> {
        (len <= self.0.len()).then(|| {
            self.0.start += len;
            Self(self.0.start - len..self.0.start)
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        if !self.0.is_empty() {
            // SAFETY: these are whole pages of a mapping that memmap2 never unmaps. `take_front` gives
            // each page one owner, and whoever has an allocation's pointer keeps the allocation.
            unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) };
        }
    }
}
