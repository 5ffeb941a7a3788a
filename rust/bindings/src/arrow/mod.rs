//! Arrow streams in both directions, through the PyCapsule interface.

mod capsule;
mod export;
mod import;

pub use capsule::take_stream;
pub use export::ArrowStream;
pub use import::for_each_batch;
