//! The order of an epoch, and the threads that build its batches.

mod permutation;
mod prefetch;
mod schedule;

pub use prefetch::Prefetcher;
pub use schedule::{Schedule, ScheduleOptions, Tail};
