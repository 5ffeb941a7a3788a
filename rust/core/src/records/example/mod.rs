//! Example and SequenceExample messages.
//!
//! ```text
//! example    1 features { 1 entry... { 1 key, 2 feature } }
//!            2 lists    { 1 entry... { 1 key, 2 { 1 feature... } } }     a SequenceExample's, one a step
//! feature    one of 1 bytes, 2 float32, 3 int64, each { 1 value... }
//! ```

mod encode;
mod feature;
mod layout;
mod parse;
mod survey;

pub use encode::{List, try_encode};
pub use feature::Kind;
pub use parse::{Feature, Parser, Schema};
pub use survey::{Seen, Survey};
