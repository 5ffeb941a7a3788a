//! Which files make up a thing, and the readers of them.

pub mod bundle;
pub mod detect;
mod literal;
mod locate;
mod reader;
mod target;

pub use literal::LiteralReader;
pub use locate::latest_checkpoint;
pub use reader::{ReadOptions, Reader};
pub use target::Target;
