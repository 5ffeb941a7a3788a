//! Dtypes, shapes, regions, and copying between regions. Nothing here knows of files.

mod destination;
mod dtype;
mod region;
mod region_set;
mod selection;

pub use destination::{Destination, Portion};
pub use dtype::{DType, Storage};
pub use region::{Dims, MAX_RANK, Region, check_shape, shape_from_proto, shape_to_proto};
pub use region_set::RegionSet;
pub use selection::{Axis, Overlap, Selection};
