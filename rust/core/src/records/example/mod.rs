//! Example and SequenceExample messages.
//!
//! ```text
//! example    1 features { 1 entry... { 1 key, 2 feature } }
//!            2 lists    { 1 entry... { 1 key, 2 { 1 feature... } } }     a SequenceExample's, one a step
//! feature    one of 1 bytes, 2 float32, 3 int64, each { 1 value... }
//! ```

mod blobs;
mod block;
mod block_column;
mod bulk;
mod column;
mod column_parser;
mod description;
mod encode;
mod encoded;
mod feature;
mod items;
mod keys;
mod layout;
mod parse;
pub mod pieces;
mod projection;
mod row_set;
mod shape;
mod short_entry;
mod spec;
mod survey;
mod usual;

pub use blobs::{parse_all, survey_all};
pub use block::Example;
pub use column::{FeatureColumn, FeatureValues, Presence, Rows};
pub use description::{Constraint, as_damage};
pub use encode::encode_all;
pub use encoded::{Decoding, Encoding};
pub use feature::Kind;
pub use items::ItemShape;
pub use parse::Schema;
pub use projection::Projection;
pub use shape::Shape;
pub use spec::Feature;
pub use survey::{Seen, Survey};
