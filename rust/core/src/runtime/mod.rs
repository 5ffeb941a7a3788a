//! Threads, interruption, `fork`, and the processor's own instructions.

pub mod cpu;
pub mod fork;
pub mod interrupt;
pub mod parallel;
pub mod warning;
