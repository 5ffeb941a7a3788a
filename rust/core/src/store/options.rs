//! How to reach an object store.

use std::collections::BTreeMap;

/// The keys are those of the `object_store` crate. The values may be secrets.
pub type StorageOptions = BTreeMap<String, String>;
