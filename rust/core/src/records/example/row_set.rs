//! A set of the rows of a block.

/// The most Examples in a block.
pub const MAX_ROWS: usize = u64::BITS as usize;

/// A number for each row of a block, such as the size of its list.
pub type PerRow = [u16; MAX_ROWS];

/// As an iterator, it gives its rows in order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RowSet(u64);

impl RowSet {
    /// The first `count` rows.
    #[inline(always)]
    pub fn first(count: usize) -> Self {
        Self(u64::MAX.unbounded_shr((MAX_ROWS - count) as u32))
    }

    #[inline(always)]
    pub fn contains(self, row: usize) -> bool {
        self.0 & 1 << row != 0
    }

    #[inline(always)]
    pub fn insert(&mut self, row: usize) {
        self.0 |= 1 << row;
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn is_subset(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }
}

impl Iterator for RowSet {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.is_empty() {
            return None;
        }
        let row = self.0.trailing_zeros() as usize;
        // Clears the lowest set bit.
        self.0 &= self.0 - 1;
        Some(row)
    }
}
