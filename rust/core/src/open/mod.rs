//! Which files make up a thing, and the readers of them. A set of files is whole, or an error.

mod candidates;
mod detect;
mod glob;
mod inventory;
mod literal;
mod locate;
mod opening;
mod private;
mod reader;
mod record_files;
mod record_names;
mod safetensors_set;
mod target;
mod walk;

pub use detect::is_v1;
pub use inventory::Inventory;
pub use literal::LiteralReader;
pub use locate::latest_checkpoint;
pub use opening::{Given, OpenOptions, open, open_bytes, open_located};
pub use private::{PrivateBytes, map_privately};
pub use reader::{ReadOptions, Reader};
pub use record_files::{FolderMeans, Labelled, record_files};
pub use safetensors_set::numbered_shards;
