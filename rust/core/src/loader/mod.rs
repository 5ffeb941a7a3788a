//! The order of an epoch, and the threads that build its batches.

mod builder;
mod in_order;
mod mix;
mod mixture;
mod permutation;
mod prefetch;
mod scan;
mod schedule;

pub use builder::inflates_repeatedly;
pub use mix::Mix;
pub use mixture::Mixture;
pub use prefetch::Prefetcher;
pub use scan::Scan;
pub use schedule::{Schedule, ScheduleOptions, Tail};
