//! Reads TFRecord files in order or by index, as raw payloads or as parsed Examples.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::detect::in_record;
use super::frame::{self, HEADER, OVERHEAD};
use super::index::FileIndex;
use super::index_dir::{IndexDir, NamedAfter};
use super::salvage::pass_damage;
use crate::io::Bytes;
use crate::io::fetch::Fetched;
use crate::records::batch::{Batch, Values};
use crate::records::counts::Counts;
use crate::records::example::{Parser, Schema};
use crate::records::file::{RecordFile, scan_all};
use crate::records::interface::{Located, Progress, Records, STREAM_BYTES, STREAM_RECORDS, Step};
use crate::runtime::{cpu, parallel};
use crate::{Cause, Error, Kind, Result};

/// Bytes of a large gather that one thread takes at a time.
const TASK_BYTES: u64 = 1 << 20;
/// A gather asks for a record this many turns before it parses it, so that cache misses overlap.
const LOOK_AHEAD: usize = 4;

pub struct TfRecords {
    files: Vec<Arc<RecordFile>>,
    schema: Option<Schema>,
    verify: bool,
    index: OnceBox<Index>,
}

struct Index {
    counts: Counts,
    files: Vec<FileIndex>,
}

impl Index {
    /// Nothing after the first damage has a known number, so the index ends there.
    fn new(mut files: Vec<FileIndex>) -> Box<Self> {
        if let Some(damaged) = files.iter().position(|file| file.damage.is_some()) {
            files.truncate(damaged + 1);
        }
        let damage = files.last().and_then(|file| file.damage.clone());
        Box::new(Self { counts: Counts::new(files.iter().map(FileIndex::count), damage), files })
    }
}

/// Turns whole records into a batch.
enum Decoder<'a> {
    Payloads(Vec<Bytes>),
    Examples(Parser<'a>),
}

impl<'a> Decoder<'a> {
    /// Adds the record at `range` of `buffer`. After an error only `finish` may follow.
    #[inline]
    fn push(&mut self, buffer: &'a Bytes, range: Range<usize>) -> Result<()> {
        let payload = range.start + HEADER as usize..range.end - 4;
        match self {
            Self::Examples(parser) => return parser.push(buffer, payload),
            Self::Payloads(payloads) => payloads.push(buffer.slice(payload)),
        }
        Ok(())
    }

    fn finish(self) -> Batch {
        match self {
            Self::Payloads(payloads) => Batch::flat(payloads.len(), [Values::Bytes(payloads)]),
            Self::Examples(parser) => parser.finish(),
        }
    }
}

impl TfRecords {
    pub fn new(files: Vec<Arc<RecordFile>>, schema: Option<Schema>, verify: bool) -> Self {
        Self { files, schema, verify, index: OnceBox::new() }
    }

    /// Each file's index, if there is a whole one by now, for a copy of this reader to `adopt`.
    pub fn export_index(&self) -> Option<Vec<Vec<u8>>> {
        let index = self.index.get().filter(|index| index.counts.total().is_ok())?;
        let encode = |(index, file): (&FileIndex, &Arc<RecordFile>)| {
            index.encode(&file.source, index.payload_crcs.is_empty())
        };
        index.files.iter().zip(&self.files).map(encode).collect()
    }

    pub fn adopt_index(&self, encoded: &[&[u8]]) {
        let decoded =
            encoded.iter().zip(&self.files).map(|(bytes, file)| FileIndex::decode(bytes, &file.source));
        if let Some(files) = decoded.collect::<Option<Vec<_>>>()
            && files.len() == self.files.len()
        {
            self.index.get_or_init(|| Index::new(files));
        }
    }

    fn index(&self) -> Result<&Index> {
        self.index.get_or_try_init(|| {
            let kept = self.files.first().and_then(|file| file.options.index_dir.as_ref()).map(IndexDir::new);
            if let Some(kept) = &kept {
                kept.list()?;
            }
            let files = scan_all(&self.files, |_, file, set_bytes| index_of(file, set_bytes, kept.as_ref()))?;
            Ok(Index::new(files))
        })
    }

    fn decoder(&self, records: usize) -> Decoder<'_> {
        match &self.schema {
            Some(schema) => Decoder::Examples(schema.parser(records)),
            None => Decoder::Payloads(Vec::with_capacity(records)),
        }
    }

    /// Verifies and decodes the records at these positions.
    fn decode_task(&self, located: &[Located], fetched: &Fetched, positions: Range<usize>) -> Result<Batch> {
        let mut decoder = self.decoder(positions.len());
        for position in positions.clone() {
            if position + LOOK_AHEAD < positions.end {
                fetched.get(position + LOOK_AHEAD).iter().step_by(64).take(16).for_each(cpu::prefetch);
            }
            let record = &located[position];
            let (buffer, range) = fetched.place(position);
            let decoded = self
                .verify_indexed(&buffer[range.clone()], record)
                .and_then(|()| decoder.push(buffer, range));
            decoded.map_err(|error| in_record(error, record.file, record.record, record.range.start))?;
        }
        Ok(decoder.finish())
    }

    #[inline]
    fn verify_indexed(&self, bytes: &[u8], located: &Located) -> Result<()> {
        let has_its_length = frame::parse_header(bytes).is_some_and(|len| len + OVERHEAD == located.size());
        let has_its_crc = located.indexed_crc.is_none_or(|indexed| bytes.ends_with(&indexed.to_le_bytes()));
        if !has_its_length || !has_its_crc {
            return Err(not_as_indexed(located));
        }
        if self.verify { frame::verify_payload(bytes) } else { Ok(()) }
    }
}

fn index_of(file: &RecordFile, set_bytes: u64, kept: Option<&IndexDir>) -> Result<FileIndex> {
    let Some(kept) = kept else { return FileIndex::scan(file, file.stream_for_scan(set_bytes)?, false) };
    if let Some(index) = kept.load(&file.source)? {
        return Ok(index);
    }
    let index = FileIndex::scan(file, file.stream_for_scan(set_bytes)?, true)?;
    kept.store(&index, &file.source, NamedAfter::Content)?;
    Ok(FileIndex { payload_crcs: Vec::new(), ..index })
}

/// Where the index came from another file, this also leaves a right one for the next reader.
#[cold]
fn not_as_indexed(located: &Located) -> Error {
    let file = located.file;
    let Some(folder) = file.options.index_dir.as_ref().filter(|_| located.indexed_crc.is_some()) else {
        return err!(DataLoss, "its length is damaged, or the file has changed since it was indexed");
    };
    let index_again = || {
        let index = FileIndex::scan(file, file.stream()?, true)?;
        IndexDir::new(folder).store(&index, &file.source, NamedAfter::Path)?;
        index.damage.map_or(Ok(()), Err)
    };
    let stale = err!(DataLoss, "the index in {folder} was made from a file that differs from this one here");
    match index_again() {
        Ok(()) => {
            stale.because(Cause::Changed).noting("this file now has an index of its own, so open it again")
        }
        Err(error) if error.kind == Kind::Io => {
            stale.because(Cause::Changed).noting("pass another index_dir")
        }
        Err(error) => error,
    }
}

/// The stream's next record. After a failure the stream is still at its start.
fn take(progress: &mut Progress, verify: bool) -> Result<Option<Bytes>> {
    let Some(len) = frame::next_len(&mut progress.stream)? else { return Ok(None) };
    let record = frame::peek(&mut progress.stream, len)?;
    if verify {
        frame::verify_payload(record)?;
    }
    let bytes = progress.stream.keep(len + OVERHEAD)?;
    progress.stream.skip(len + OVERHEAD)?;
    Ok(Some(bytes))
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

impl Records for TfRecords {
    fn files(&self) -> &[Arc<RecordFile>] {
        &self.files
    }

    fn counts(&self) -> Result<&Counts> {
        Ok(&self.index()?.counts)
    }

    fn plain_sizes(&self) -> Result<Vec<u64>> {
        Ok(self.index()?.files.iter().map(FileIndex::end).collect())
    }

    fn locate(&self, indices: &[u64]) -> Result<Vec<Located<'_>>> {
        let index = self.index()?;
        let mut located = Vec::with_capacity(indices.len());
        for &number in indices {
            let (file, record) = index.counts.locate(number)?;
            let FileIndex { offsets, payload_crcs, .. } = &index.files[file];
            let range = offsets[record as usize]..offsets[record as usize + 1];
            let indexed_crc = payload_crcs.get(record as usize).copied();
            located.push(Located { file: &self.files[file], record, range, indexed_crc });
        }
        Ok(located)
    }

    fn start_batch(&self, _: usize) -> Result<Batch> {
        Ok(self.decoder(0).finish())
    }

    fn decode(&self, located: &[Located], fetched: &Fetched, batch: &mut Batch, len: usize) -> Result<()> {
        let bytes: u64 = located.iter().map(Located::size).sum();
        let count = located.len() as u64;
        let tasks = parallel::chunks(0..count, count.div_ceil(bytes.div_ceil(TASK_BYTES)));
        let parts = parallel::map(tasks, bytes, |positions, _| {
            self.decode_task(located, fetched, positions.start as usize..positions.end as usize)
        })?;
        parts.into_iter().try_for_each(|part| batch.append(part, len))
    }

    fn read_on(&self, position: usize, progress: &mut Progress, salvage: bool) -> Result<Vec<Result<Step>>> {
        let file = &self.files[position];
        let first_record = progress.record;
        let start = progress.stream.position();
        let mut records = Vec::new();
        let mut damage = None;
        while records.len() < STREAM_RECORDS && progress.stream.position() - start < STREAM_BYTES {
            // Salvaging tells sound from damaged by the checksums, so it always verifies.
            match take(progress, self.verify || salvage) {
                Ok(Some(bytes)) => records.push(bytes),
                Ok(None) => {
                    progress.has_ended = true;
                    break;
                }
                Err(error) => {
                    damage = Some(in_record(error, file, progress.record, progress.stream.position()));
                    break;
                }
            }
            progress.record += 1;
        }

        let mut decoder = self.decoder(records.len());
        let mut offset = start;
        for (bytes, record) in records.iter().zip(first_record..) {
            if let Err(error) = decoder.push(bytes, 0..bytes.len()) {
                return Ok(vec![
                    Ok(Step::Records(decoder.finish())),
                    Err(in_record(error, file, record, offset)),
                ]);
            }
            offset += bytes.len() as u64;
        }
        let mut steps = vec![Ok(Step::Records(decoder.finish()))];
        match damage {
            Some(damage) if salvage && damage.kind == Kind::DataLoss => {
                steps.push(Ok(Step::Lost(skip(progress, damage)?)))
            }
            // The file is of another kind, which a cursor that salvages passes over.
            Some(refusal) if refusal.kind == Kind::Format => return Err(refusal),
            Some(error) => steps.push(Err(error)),
            None => {}
        }
        Ok(steps)
    }
}
