//! A result buffer that several threads fill at once.
//!
//! Pieces interleave in a result (think of column slices), so `split_at_mut` cannot share it out.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use super::Overlap;

pub struct Destination<'a> {
    start: *mut u8,
    len: usize,
    element: usize,
    borrowed: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]`, and the only way to its bytes is `window`, whose caller
// promises that no two threads reach the same ones.
unsafe impl Sync for Destination<'_> {}

impl<'a> Destination<'a> {
    pub fn new(buffer: &'a mut [u8], element_size: u64) -> Self {
        Self {
            start: buffer.as_mut_ptr(),
            len: buffer.len(),
            element: element_size as usize,
            borrowed: PhantomData,
        }
    }

    /// The part of the result that `elements` of a piece go to.
    ///
    /// # Safety
    /// Windows that exist at once must be of disjoint pieces under one selection, or be disjoint
    /// ranges of one piece. Each element of a result comes from one element of one piece, so such
    /// windows share no byte.
    pub unsafe fn window<'w>(&'w self, overlap: &'w Overlap, elements: Range<u64>) -> Window<'w> {
        Window { destination: self, overlap, elements }
    }
}

pub struct Window<'w> {
    destination: &'w Destination<'w>,
    overlap: &'w Overlap,
    elements: Range<u64>,
}

impl Window<'_> {
    /// The window's bytes, if they are all taken and lie side by side in the result.
    #[inline]
    pub fn contiguous(&mut self) -> Option<&mut [u8]> {
        self.run(self.overlap.contiguous(&self.elements)?, self.elements.end - self.elements.start)
    }

    /// Copies the elements that are taken. `bytes` holds the piece's from number `first` on.
    pub fn scatter(&mut self, bytes: &[u8], first: u64) {
        let (overlap, elements, element) = (self.overlap, self.elements.clone(), self.destination.element);
        overlap.for_each_run(&elements, |from, to, len| {
            let source = bytes.get((from - first) as usize * element..);
            if let Some((source, target)) = source.zip(self.run(to, len)) {
                copy(source, target);
            }
        });
    }

    #[inline]
    fn run(&mut self, offset: u64, len: u64) -> Option<&mut [u8]> {
        let element = self.destination.element;
        let (offset, len) = ((offset as usize).checked_mul(element)?, (len as usize).checked_mul(element)?);
        // SAFETY: the range is inside the borrowed buffer, as checked here. It is one of this
        // window's runs, which no other window reaches, and `&mut self` allows one at a time.
        (offset.checked_add(len)? <= self.destination.len)
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.destination.start.add(offset), len) })
    }
}

/// Fills `target` from the front of `source`. A call to `memcpy` would dwarf a single element's copy.
#[inline]
fn copy(source: &[u8], target: &mut [u8]) {
    let target_len = target.len();
    let mut front = |len: usize| {
        if let Some((source, target)) = source.get(..len).zip(target.get_mut(..len)) {
            target.copy_from_slice(source);
        }
    };
    match target_len {
        1 => front(1),
        2 => front(2),
        4 => front(4),
        8 => front(8),
        len => front(len),
    }
}
