//! The numbers of the fields.

pub const FEATURES: u64 = 1;
pub const LISTS: u64 = 2;
/// The number of a map's entries, of a list's steps and of a feature's values.
pub const ITEM: u64 = 1;
pub const KEY: u64 = 1;
pub const VALUE: u64 = 2;
