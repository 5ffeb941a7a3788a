//! Turns whole records into a batch: of their payloads, or of the features of their Examples.

use super::frame::HEADER;
use crate::io::Bytes;
use crate::records::batch::{Batch, Values};
use crate::records::example::{Example, Schema};
use crate::records::strings::Strings;
use crate::{Error, Result};

/// Decodes records up to the first that fails, and returns that error too. Each record comes with the buffer
/// that it lies within. See `Schema::parse` for `max_bytes`.
pub fn decode<'a>(
    schema: Option<&Schema>,
    records: impl ExactSizeIterator<Item = Result<(&'a [u8], &'a Bytes)>>,
    max_bytes: Option<u64>,
) -> (Batch, Option<Error>) {
    let mut payloads = records.map(|record| {
        let (record, buffer) = record?;
        Ok(Example { bytes: &record[HEADER as usize..record.len() - 4], owner: Some(buffer) })
    });
    if let Some(schema) = schema {
        return schema.parse(payloads, max_bytes);
    }
    let mut strings = Strings::default();
    let pushed = payloads.try_for_each(|payload: Result<Example>| {
        let Example { bytes, owner } = payload?;
        Ok(strings.push_from(bytes, owner)?)
    });
    (Batch::flat(strings.count(), [Values::Bytes(strings)]), pushed.err())
}
