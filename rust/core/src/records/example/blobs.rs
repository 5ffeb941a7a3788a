//! Parses and surveys Examples that are given as byte strings.

use super::block::Example;
use super::parse::Schema;
use super::survey::Survey;
use crate::Result;
use crate::records::batch::Batch;
use crate::runtime::interrupt;

/// The number of Examples between checks for Ctrl-C.
const CHECKED_EVERY: usize = 256;

pub fn parse_all(schema: &Schema, examples: &[&[u8]]) -> Result<Batch> {
    match schema.parse(interruptible(examples), None) {
        (batch, None) => Ok(batch),
        (batch, Some(error)) => Err(error.in_record(batch.len as u64)),
    }
}

pub fn survey_all(examples: &[&[u8]]) -> Result<Survey> {
    let mut survey = Survey::default();
    for (example, record) in interruptible(examples).zip(0..) {
        survey.add(example?.bytes);
        if survey.others > 0 {
            return Err(
                err!(Format, "not an Example message, so no features can be inferred").in_record(record)
            );
        }
    }
    Ok(survey)
}

fn interruptible<'e>(examples: &[&'e [u8]]) -> impl ExactSizeIterator<Item = Result<Example<'e>>> {
    examples.iter().enumerate().map(|(record, bytes)| {
        if record.is_multiple_of(CHECKED_EVERY) {
            interrupt::check()?;
        }
        Ok(Example { bytes, owner: None })
    })
}
