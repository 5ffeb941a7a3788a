//! Object stores and the web, through the `object_store` crate. All async code is in here.

mod bucket;
mod client;
pub mod credentials;
mod download;
mod errors;
mod object;
mod reader;
mod runtime;
mod settings;
mod transport;
mod upload;
mod url;
mod web;

pub use url::store_for;
