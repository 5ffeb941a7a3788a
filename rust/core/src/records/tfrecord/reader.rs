//! Reads TFRecord files in order or by index, as raw payloads or as parsed Examples.

use std::path::PathBuf;

use once_cell::race::OnceBox;

use super::frame::{self, HEADER, OVERHEAD};
use super::index::FileIndex;
use super::salvage::pass_damage;
use crate::io::cache::MAX_MAPPINGS;
use crate::io::{Bytes, Source};
use crate::records::example::Schema;
use crate::records::files::scan_all;
use crate::records::{Batch, Counts, Place, RecordFile, Records, STREAM_BYTES, STREAM_RECORDS, Step, Values};
use crate::runtime::{cpu, parallel};
use crate::{Context, Error, Kind, Result};

/// Bytes of a large gather that one thread takes at a time.
const TASK_BYTES: u64 = 1 << 20;
/// A gather asks for a record this many turns before it parses it, so that cache misses overlap.
const LOOK_AHEAD: usize = 4;

pub struct TfRecords {
    files: Vec<RecordFile>,
    schema: Option<Schema>,
    verify: bool,
    index_dir: Option<PathBuf>,
    index: OnceBox<(Counts, Vec<FileIndex>)>,
}

/// One whole record, not yet verified, and where it is from.
struct Framed<'a> {
    bytes: Bytes,
    file: &'a Source,
    record: u64,
    offset: u64,
}

impl TfRecords {
    pub fn new(
        files: Vec<RecordFile>,
        schema: Option<Schema>,
        verify: bool,
        index_dir: Option<PathBuf>,
    ) -> Self {
        Self { files, schema, verify, index_dir, index: OnceBox::new() }
    }

    /// Each file's index, if there is a whole one by now, for a copy of this reader to `adopt`.
    pub fn export_index(&self) -> Option<Vec<Vec<u8>>> {
        let (_, indexes) = self.index.get().filter(|(counts, _)| counts.total().is_ok())?;
        indexes.iter().zip(&self.files).map(|(index, file)| index.encode(&file.source)).collect()
    }

    pub fn adopt_index(&self, encoded: &[&[u8]]) {
        let decode = |(bytes, file): (&&[u8], &RecordFile)| FileIndex::decode(bytes, &file.source);
        let indexes: Option<Vec<_>> = encoded.iter().zip(&self.files).map(decode).collect();
        if let Some(indexes) = indexes.filter(|indexes| indexes.len() == self.files.len()) {
            self.index.get_or_init(|| join(indexes));
        }
    }

    fn index(&self) -> Result<&(Counts, Vec<FileIndex>)> {
        self.index.get_or_try_init(|| {
            let folder = self.index_dir.as_deref();
            let indexes = scan_all(&self.files, |file, open| {
                if let Some(kept) = folder.and_then(|folder| FileIndex::load(folder, &file.source)) {
                    return Ok(kept);
                }
                let index = FileIndex::scan(file, open()?)?;
                folder.map_or(Ok(()), |folder| index.store(folder, &file.source)).map(|()| index)
            })?;
            Ok(join(indexes))
        })
    }

    /// The records in the order of `indices`, though each file is opened once.
    fn fetch(&self, indices: &[u64]) -> Result<Vec<Framed<'_>>> {
        let (counts, indexes) = self.index()?;
        let mut fetched: Vec<_> = std::iter::repeat_with(|| None).take(indices.len()).collect();
        for group in counts.by_file(indices)?.chunk_by(|a, b| a.0 == b.0) {
            let number = group.first().map_or(0, |(file, ..)| *file);
            let Some((file, index)) = self.files.get(number).zip(indexes.get(number)) else { continue };
            let handle = file.plain().and_then(Source::handle).in_file(file.path())?;
            // A shared record keeps its whole file open or inflated, beyond the cache's bounds.
            let may_share = file.compression()?.is_none() && self.files.len() as u64 <= MAX_MAPPINGS;
            for &(_, record, row) in group {
                let Some(&[offset, end]) = index.offsets.get(record as usize..record as usize + 2) else {
                    continue;
                };
                let bytes = handle
                    .share(offset..end)
                    .map_err(|error| frame::blame(error, &file.source, record, offset))?;
                let bytes = if may_share { bytes } else { bytes.to_vec().into() };
                if let Some(slot) = fetched.get_mut(row) {
                    *slot = Some(Framed { bytes, file: &file.source, record, offset });
                }
            }
        }
        Ok(fetched.into_iter().flatten().collect())
    }

    /// Decodes records up to the first that fails, whose error comes with them.
    fn decode(&self, records: &[Framed], verify: impl Fn(&[u8]) -> Result<()>) -> (Batch, Option<Error>) {
        let mut parser = self.schema.as_ref().map(|schema| schema.parser(records.len()));
        let (mut payloads, mut failure) = (Vec::new(), None);
        for (position, Framed { bytes, file, record, offset }) in records.iter().enumerate() {
            let ahead = records.get(position + LOOK_AHEAD).map_or(&[][..], |ahead| &ahead.bytes);
            ahead.iter().step_by(64).take(16).for_each(cpu::prefetch);
            let payload = HEADER as usize..bytes.len().saturating_sub(4);
            let decoded = verify(bytes).and_then(|()| match &mut parser {
                Some(parser) => parser.push(bytes, payload),
                None => {
                    payloads.push(bytes.slice(payload));
                    Ok(())
                }
            });
            if let Err(error) = decoded {
                failure = Some(frame::blame(error, file, *record, *offset));
                break;
            }
        }
        (
            parser.map_or_else(
                || Batch::flat(payloads.len(), [Values::Bytes(payloads)]),
                |parser| parser.finish(),
            ),
            failure,
        )
    }

    /// The stream's next record, verified. After a failure the stream is still at its start.
    fn take(&self, place: &mut Place, verify: bool) -> Result<Option<Bytes>> {
        let Some(len) = frame::next_len(&mut place.stream)? else { return Ok(None) };
        let record = frame::peek(&mut place.stream, len)?;
        if verify {
            frame::verify_payload(record)?;
        }
        let bytes = place.stream.keep(len + OVERHEAD)?;
        place.stream.skip(len + OVERHEAD).map(|_| Some(bytes))
    }
}

/// Nothing after the first damage has a known number, so the index ends there.
fn join(mut indexes: Vec<FileIndex>) -> Box<(Counts, Vec<FileIndex>)> {
    indexes.truncate(
        indexes.iter().position(|index| index.damage.is_some()).map_or(usize::MAX, |file| file + 1),
    );
    let damage = indexes.last().and_then(|index| index.damage.clone());
    Box::new((Counts::new(indexes.iter().map(FileIndex::count), damage), indexes))
}

impl Records for TfRecords {
    fn files(&self) -> &[RecordFile] {
        &self.files
    }

    fn counts(&self) -> Result<&Counts> {
        Ok(&self.index()?.0)
    }

    fn gather(&self, indices: &[u64]) -> Result<Batch> {
        let records = self.fetch(indices)?;
        let verify = |record: &[u8]| {
            let is_as_indexed =
                frame::parse_header(record).is_some_and(|len| len + OVERHEAD == record.len() as u64);
            ensure!(
                is_as_indexed,
                DataLoss,
                "its length is damaged, or the file has changed since it was indexed"
            );
            if self.verify { frame::verify_payload(record) } else { Ok(()) }
        };
        let decode = |records, _: &mut Vec<u8>| match self.decode(records, verify) {
            (batch, None) => Ok(batch),
            (_, Some(error)) => Err(error),
        };
        let bytes: u64 = records.iter().map(|record| record.bytes.len() as u64).sum();
        let tasks = records.chunks(records.len().div_ceil(bytes.div_ceil(TASK_BYTES).max(1) as usize).max(1));
        let batches = parallel::map(tasks, bytes, decode)?;
        batches.into_iter().reduce(Batch::joined).map_or_else(|| decode(&[], &mut Vec::new()), Ok)
    }

    fn read_on(&self, file: &RecordFile, place: &mut Place, salvage: bool) -> Result<Vec<Result<Step>>> {
        let (mut records, mut damage, start) = (Vec::new(), None, place.stream.position());
        while records.len() < STREAM_RECORDS
            && place.stream.position() - start < STREAM_BYTES
            && !place.has_ended
        {
            let (record, offset) = (place.record, place.stream.position());
            // Salvaging tells sound from damaged by the checksums, so it always verifies.
            match self.take(place, self.verify || salvage) {
                Ok(Some(bytes)) => records.push(Framed { bytes, file: &file.source, record, offset }),
                Ok(None) => place.has_ended = true,
                Err(error) => {
                    damage = Some(frame::blame(error, &file.source, record, offset));
                    break;
                }
            }
            place.record += 1;
        }
        let (batch, failure) = self.decode(&records, |_| Ok(()));
        let last = match (failure, damage) {
            (None, Some(damage)) if salvage && damage.kind == Kind::DataLoss => {
                Some(Ok(Step::Lost(skip(place, damage)?)))
            }
            (failure, damage) => failure.or(damage).map(Err),
        };
        Ok(std::iter::once(Ok(Step::Records(batch))).chain(last).collect())
    }
}

/// Passes `damage`, and adds to it what that cost.
fn skip(place: &mut Place, damage: Error) -> Result<Error> {
    let start = place.stream.position();
    place.record += 1;
    match pass_damage(place) {
        Ok(()) => Ok(damage.noting(format!("{} bytes were skipped", place.stream.position() - start))),
        // A compressed stream cannot be picked up again.
        Err(error) if error.is_about_content() => {
            place.has_ended = true;
            Ok(damage.noting("the rest of the file is lost"))
        }
        Err(error) => Err(error),
    }
}
