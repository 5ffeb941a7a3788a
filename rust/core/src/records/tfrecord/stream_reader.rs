//! Reads a TFRecord file in order, with no index: finds runs of whole records, then decodes each run.

use super::decoder::Decoder;
use super::detect::in_record;
use super::frame;
use super::hop::record_at;
use super::salvage::pass_damage;
use crate::io::Bytes;
use crate::records::batch::Batch;
use crate::records::example::Schema;
use crate::records::file::RecordFile;
use crate::records::interface::{Progress, STREAM_BYTES, STREAM_RECORDS, Step};
use crate::runtime::parallel;
use crate::{Error, Kind, Result};

/// The most runs that are decoded at once.
const MOST_RUNS: usize = 16;
/// How much larger than its records a batch of compressed arrays is taken to be.
const EXPANSION: u64 = 64;

pub struct StreamReader<'a> {
    pub file: &'a RecordFile,
    pub schema: Option<&'a Schema>,
    pub verify: bool,
    pub salvage: bool,
}

/// Consecutive records with sound headers. They share one buffer, and become one batch.
struct Run {
    bytes: Bytes,
    /// Where each record ends in `bytes`.
    ends: Vec<usize>,
    first_record: u64,
    offset: u64,
}

impl StreamReader<'_> {
    pub fn read_on(&self, progress: &mut Progress) -> Result<Vec<Result<Step>>> {
        // The first records come at once. Reading further ahead pays only where there is parsing to share.
        let is_shared = self.schema.is_some() && progress.record > 0 && parallel::threads() > 1;
        let most_runs = if is_shared { MOST_RUNS } else { 1 };
        let start = progress.stream.position();
        let mut runs = Vec::new();
        let mut damage = None;
        while runs.len() < most_runs
            && progress.stream.position() - start < most_runs as u64 * self.run_bytes()
        {
            match self.take_run(progress) {
                Ok(Some(run)) => runs.push(run),
                Ok(None) => {
                    progress.has_ended = true;
                    break;
                }
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) => {
                    damage = Some(in_record(error, self.file, progress.record, progress.stream.position()));
                    break;
                }
            }
        }

        let bytes = (progress.stream.position() - start) * self.expansion();
        let mut steps = Vec::new();
        for (batch, failure) in parallel::map(&runs, bytes, |run, _| Ok(self.decode(run)))? {
            steps.push(Ok(Step::Records(batch)));
            if let Some(error) = failure {
                steps.push(Err(error));
                return Ok(steps);
            }
        }
        match damage {
            Some(damage) if self.salvage && damage.kind == Kind::DataLoss => {
                steps.push(Ok(Step::Lost(skip(progress, damage)?)))
            }
            // The file is of another kind, which a cursor that salvages passes over.
            Some(refusal) if refusal.kind == Kind::Format => return Err(refusal),
            Some(error) => steps.push(Err(error)),
            None => {}
        }
        Ok(steps)
    }

    fn expansion(&self) -> u64 {
        if self.schema.is_some_and(Schema::expands) { EXPANSION } else { 1 }
    }

    fn run_bytes(&self) -> u64 {
        STREAM_BYTES / self.expansion()
    }

    /// The stream's next record, and those after it that the stream has at hand. After a failure the
    /// stream is still at that record's start.
    fn take_run(&self, progress: &mut Progress) -> Result<Option<Run>> {
        let stream = &mut progress.stream;
        let Some(len) = frame::next_len(stream)? else { return Ok(None) };
        let first = frame::peek(stream, len)?;
        // Salvaging tells sound from damaged by the checksums, so it always verifies, and does so here.
        if self.salvage {
            frame::verify_payload(first)?;
        }
        let run_bytes = self.run_bytes();
        let mut end = first.len();
        let mut ends = vec![end];
        let at_hand = stream.peek(0)?;
        while ends.len() < STREAM_RECORDS && (end as u64) < run_bytes {
            let Some(record) = record_at(at_hand, end) else { break };
            if self.salvage && frame::verify_payload(record).is_err() {
                break;
            }
            end += record.len();
            ends.push(end);
        }
        let bytes = stream.keep(end as u64)?;
        let run = Run { bytes, ends, first_record: progress.record, offset: stream.position() };
        stream.skip(end as u64)?;
        progress.record += run.ends.len() as u64;
        Ok(Some(run))
    }

    /// The records of the run up to any that fails, and why that one does.
    fn decode(&self, run: &Run) -> (Batch, Option<Error>) {
        let mut decoder = Decoder::new(self.schema, run.ends.len());
        let mut start = 0;
        for (&end, record) in run.ends.iter().zip(run.first_record..) {
            let is_unverified = self.verify && !self.salvage;
            let verified = if is_unverified { frame::verify_payload(&run.bytes[start..end]) } else { Ok(()) };
            if let Err(error) = verified.and_then(|()| decoder.push(&run.bytes, start..end)) {
                let error = in_record(error, self.file, record, run.offset + start as u64);
                return (decoder.finish(), Some(error));
            }
            start = end;
        }
        (decoder.finish(), None)
    }
}

/// Passes `damage`, and adds to it what that cost.
fn skip(progress: &mut Progress, damage: Error) -> Result<Error> {
    let start = progress.stream.position();
    progress.record += 1;
    match pass_damage(progress) {
        Ok(()) => Ok(damage.noting(format!("{} bytes were skipped", progress.stream.position() - start))),
        // A compressed stream cannot be picked up again.
        Err(error) if error.is_about_content() => {
            progress.has_ended = true;
            Ok(damage.noting("the rest of the file is lost"))
        }
        Err(error) => Err(error),
    }
}
