//! The numbers of the fields that hold a slice.

pub const SAVED_SLICE: u64 = 2;
pub const SLICE_VALUES: u64 = 3;
