//! Where files are kept.

pub mod paths;
pub mod publish;
pub mod sys;
