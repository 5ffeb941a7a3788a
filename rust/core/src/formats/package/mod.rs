//! Memmapped packages: regions from offset 0, a `PackageDirectory`, and the directory's offset in
//! the last eight bytes. `proto/package.proto` describes the directory and our annotation of it.

mod layout;
mod names;
mod read;
mod write;

pub use layout::GRAPH;
pub use read::{Directory, read};
pub use write::PackageWriter;
