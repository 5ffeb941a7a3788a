//! Threads, waiting, interruption, `fork`, and the processor's own instructions.

pub mod cpu;
pub mod fork;
pub mod interrupt;
pub mod once;
pub mod parallel;
pub mod simd;
pub mod wait;
pub mod warning;
