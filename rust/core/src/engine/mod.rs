//! Reads any catalog: plans which bytes a request needs, then verifies, decodes and copies them.

mod check;
mod copy;
mod plan;
mod strings;

pub use check::{Problem, check};
pub use copy::{Verify, fill, refill};
pub use plan::Plan;
pub use strings::Strings;
