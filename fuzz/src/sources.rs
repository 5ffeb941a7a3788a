//! The input as a file.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use tensorpack_core::io::{Output, Source};
use tensorpack_core::store::{Condition, Location, MemoryStore, StorageOptions};

/// Joins the files of an input that has two.
const SEPARATOR: &[u8] = b"<next>";

static STORE: LazyLock<MemoryStore> = LazyLock::new(MemoryStore::create);

/// An input of odd length is read by position, and any other in place, as a mapping is.
pub fn source(name: &str, bytes: &[u8]) -> Arc<Source> {
    if bytes.len().is_multiple_of(2) { Source::from_bytes(bytes.to_vec()) } else { in_store(name, bytes) }
}

pub fn in_store(name: &str, bytes: &[u8]) -> Arc<Source> {
    STORE.take_requests();
    let url = format!("{}/{name}", STORE.url());
    let store = || {
        let location = Location::parse(Path::new(&url), &StorageOptions::default())?;
        let mut output = Output::create(&location, false)?;
        output.write(bytes)?;
        output.finish()?.publish(Condition::Always)?;
        Source::file(&location, false)
    };
    store().expect("the store in memory takes any file")
}

/// The first file, and the second if there is one.
pub fn split(bytes: &[u8]) -> (&[u8], Option<&[u8]>) {
    match bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        Some(end) => (&bytes[..end], Some(&bytes[end + SEPARATOR.len()..])),
        None => (bytes, None),
    }
}
