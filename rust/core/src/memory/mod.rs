//! Memory for results and batches.

mod arena;
pub mod pages;
mod recycle;
mod zeroed;

pub use arena::{Arena, Plot};
pub use recycle::Buffer;
pub use zeroed::zeroed;
