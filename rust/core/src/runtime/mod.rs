//! Threads, interruption and `fork`.

pub mod fork;
pub mod interrupt;
pub mod parallel;
