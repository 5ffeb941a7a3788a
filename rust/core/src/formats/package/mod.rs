//! Memmapped packages: regions from offset 0, a `PackageDirectory`, and the directory's offset in
//! the last eight bytes. `proto/package.proto` describes the directory and our annotation of it.

mod names;
mod read;
mod write;

pub use read::{Directory, read};
pub use write::PackageWriter;

pub const PREFIX: &str = "memmapped_package://";
/// By convention, the element that holds the GraphDef.
pub const GRAPH: &str = ".";

const ANNOTATION_VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"tnsrpack";
/// A few million elements.
const MAX_DIRECTORY_BYTES: u64 = 1 << 28;
