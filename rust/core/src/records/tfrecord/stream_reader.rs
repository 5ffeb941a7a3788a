//! Reads a TFRecord file in order, with no index: finds runs of whole records, then decodes each run.

use std::collections::VecDeque;

use super::decoder;
use super::detect::in_record;
use super::frame;
use super::hop::record_at;
use super::salvage::seek_past_damage;
use crate::io::Bytes;
use crate::records::batch::Batch;
use crate::records::example::Schema;
use crate::records::file::RecordFile;
use crate::records::interface::{Progress, STREAM_BYTES, STREAM_RECORDS, StreamItem};
use crate::runtime::parallel;
use crate::{Error, Kind, Result};

/// The most runs that are decoded at once.
const MAX_RUNS: usize = 16;
/// Each column takes some time in every batch, so with many columns a run has this much for each of them.
const RUN_BYTES_PER_COLUMN: u64 = 16 << 10;
const MAX_RUN_BYTES: u64 = 4 * STREAM_BYTES;
/// Decoding a run stops once its output exceeds this. The rest goes back to the backlog.
const MAX_DECODED_BYTES: u64 = 4 * STREAM_BYTES;

pub struct StreamReader<'a> {
    pub file: &'a RecordFile,
    pub schema: Option<&'a Schema>,
    pub verify: bool,
    pub salvage: bool,
}

/// Consecutive records with valid headers. They share one buffer, and become one batch.
struct Run {
    bytes: Bytes,
    /// Where each record ends in `bytes`.
    ends: Vec<usize>,
    first_record: u64,
    offset: u64,
}

impl Run {
    /// Where the record at `position` starts in `bytes`.
    fn start_of(&self, position: usize) -> usize {
        position.checked_sub(1).map_or(0, |previous| self.ends[previous])
    }

    /// Keeps the first `count` records, and returns the others if there are any.
    fn split_off(&mut self, count: usize) -> Option<Self> {
        if count >= self.ends.len() {
            return None;
        }
        let start = self.start_of(count);
        let ends = self.ends.drain(count..).map(|end| end - start).collect();
        let bytes = self.bytes.slice(start..self.bytes.len());
        self.bytes = self.bytes.slice(0..start);
        Some(Self {
            bytes,
            ends,
            first_record: self.first_record + count as u64,
            offset: self.offset + start as u64,
        })
    }
}

/// Runs that were read but not decoded yet, because decoding them all at once would take too much memory.
#[derive(Default)]
pub struct Backlog {
    runs: VecDeque<Run>,
    /// What follows the runs, or `None` if more records may follow.
    ending: Option<Ending>,
    /// The mean decoded size of a record in the latest batch.
    decoded_record_bytes: Option<u64>,
}

enum Ending {
    EndOfFile,
    Damage(Error),
}

impl Backlog {
    /// Takes a few runs, cut so that each is expected to decode to `STREAM_BYTES`. Also returns their
    /// expected decoded size.
    fn take_expanding_runs(&mut self) -> (Vec<Run>, u64) {
        let record_bytes = self.decoded_record_bytes.unwrap_or(STREAM_BYTES).max(1);
        let max_runs = if self.decoded_record_bytes.is_some() { 2 * parallel::threads() } else { 1 };
        let mut runs = Vec::new();
        let mut bytes = 0;
        while runs.len() < max_runs.min(MAX_RUNS)
            && bytes < MAX_RUNS as u64 * STREAM_BYTES
            && let Some(mut run) = self.runs.pop_front()
        {
            if let Some(rest) = run.split_off(STREAM_BYTES.div_ceil(record_bytes) as usize) {
                self.runs.push_front(rest);
            }
            bytes += run.ends.len() as u64 * record_bytes;
            runs.push(run);
        }
        (runs, bytes)
    }
}

impl StreamReader<'_> {
    pub fn read_next(&self, progress: &mut Progress) -> Result<Vec<Result<StreamItem>>> {
        if progress.backlog.runs.is_empty() {
            self.fill_backlog(progress)?;
        }
        let mut items = self.decode_backlog(&mut progress.backlog)?;
        if !progress.backlog.runs.is_empty() || items.last().is_some_and(Result::is_err) {
            return Ok(items);
        }
        match progress.backlog.ending.take() {
            Some(Ending::EndOfFile) => progress.has_ended = true,
            Some(Ending::Damage(damage)) if self.salvage && damage.kind == Kind::DataLoss => {
                items.push(Ok(StreamItem::Skipped(skip_damage(progress, damage)?)))
            }
            // The file is not TFRecords. A salvaging cursor skips the whole file on this error.
            Some(Ending::Damage(refusal)) if refusal.kind == Kind::Format => return Err(refusal),
            Some(Ending::Damage(error)) => items.push(Err(error)),
            None => {}
        }
        Ok(items)
    }

    fn expands(&self) -> bool {
        self.schema.is_some_and(Schema::expands)
    }

    /// A run ends with the record that takes it to this size.
    fn run_bytes(&self) -> u64 {
        let columns = self.schema.map_or(1, Schema::column_count) as u64;
        (columns * RUN_BYTES_PER_COLUMN).clamp(STREAM_BYTES, MAX_RUN_BYTES)
    }

    fn fill_backlog(&self, progress: &mut Progress) -> Result<()> {
        // Read one run at first, to return it quickly. Reading more helps only if several threads can parse.
        let is_shared = self.schema.is_some() && progress.record > 0 && parallel::threads() > 1;
        let max_runs = if is_shared { MAX_RUNS } else { 1 };
        let start = progress.stream.position();
        // Read as many bytes as for runs of the usual size, but at least two runs for each thread.
        let bytes_for_threads = max_runs.min(2 * parallel::threads()) as u64 * self.run_bytes();
        let max_bytes = bytes_for_threads.max(max_runs as u64 * STREAM_BYTES);
        while progress.backlog.runs.len() < max_runs
            && progress.backlog.ending.is_none()
            && progress.stream.position() - start < max_bytes
        {
            match self.take_run(progress) {
                Ok(Some(run)) if run.first_record >= progress.first_wanted => {
                    progress.backlog.runs.push_back(run)
                }
                Ok(Some(mut run)) => {
                    let unwanted = progress.first_wanted - run.first_record;
                    progress.backlog.runs.extend(run.split_off(unwanted as usize));
                }
                Ok(None) => progress.backlog.ending = Some(Ending::EndOfFile),
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) => {
                    let damage = in_record(error, self.file, progress.record, progress.stream.position());
                    progress.backlog.ending = Some(Ending::Damage(damage));
                }
            }
        }
        Ok(())
    }

    /// Decodes the first runs of the backlog, up to any record that fails.
    fn decode_backlog(&self, backlog: &mut Backlog) -> Result<Vec<Result<StreamItem>>> {
        let (runs, bytes) = if self.expands() {
            backlog.take_expanding_runs()
        } else {
            let bytes = backlog.runs.iter().map(|run| run.bytes.len() as u64).sum();
            (backlog.runs.drain(..).collect(), bytes)
        };
        let decoded = parallel::map(&runs, bytes, |run, _| Ok(self.decode(run)))?;
        let mut items = Vec::new();
        let mut runs = runs.into_iter();
        for (batch, failure) in decoded {
            let rest = runs.next().and_then(|mut run| run.split_off(batch.len));
            if self.expands() {
                backlog.decoded_record_bytes = batch.bytes().checked_div(batch.len as u64);
            }
            items.push(Ok(StreamItem::Records(batch)));
            if let Some(error) = failure {
                items.push(Err(error));
                break;
            }
            if let Some(rest) = rest {
                // The records were larger than expected. Later runs are decoded again when their turn comes.
                for run in runs.rev() {
                    backlog.runs.push_front(run);
                }
                backlog.runs.push_front(rest);
                break;
            }
        }
        Ok(items)
    }

    /// Takes the stream's next record, and those after it that are already buffered. After a failure the
    /// stream is still at that record's start.
    fn take_run(&self, progress: &mut Progress) -> Result<Option<Run>> {
        let stream = &mut progress.stream;
        let Some(len) = frame::next_len(stream)? else { return Ok(None) };
        let first = frame::peek(stream, len)?;
        // Salvaging finds damage by the checksums, so it always verifies, and does so here and not in
        // `decode`.
        if self.salvage {
            frame::verify_payload(first)?;
        }
        let mut end = first.len();
        let mut ends = vec![end];
        let buffered = stream.peek(0)?;
        let max_bytes = self.run_bytes();
        while ends.len() < STREAM_RECORDS && (end as u64) < max_bytes {
            let Some(record) = record_at(buffered, end) else { break };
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

    /// Decodes a run up to the first record that fails, and returns that error too. If decoding expands
    /// the records, it stops early at `MAX_DECODED_BYTES`.
    fn decode(&self, run: &Run) -> (Batch, Option<Error>) {
        let verified = (0..run.ends.len()).map(|position| {
            let record = &run.bytes[run.start_of(position)..run.ends[position]];
            if self.verify && !self.salvage {
                frame::verify_payload(record)?;
            }
            Ok((record, &run.bytes))
        });
        let max_bytes = self.expands().then_some(MAX_DECODED_BYTES);
        let (batch, failure) = decoder::decode(self.schema, verified, max_bytes);
        let record = run.first_record + batch.len as u64;
        let offset = run.offset + run.start_of(batch.len) as u64;
        (batch, failure.map(|error| in_record(error, self.file, record, offset)))
    }
}

/// Skips the damaged bytes, and adds to the error how much was lost.
fn skip_damage(progress: &mut Progress, damage: Error) -> Result<Error> {
    let start = progress.stream.position();
    progress.record += 1;
    match seek_past_damage(progress) {
        Ok(()) => Ok(damage.noting(format!("{} bytes were skipped", progress.stream.position() - start))),
        // A compressed stream cannot be resumed after damage.
        Err(error) if error.is_about_content() => {
            progress.has_ended = true;
            Ok(damage.noting("the rest of the file is lost"))
        }
        Err(error) => Err(error),
    }
}
