//! Reads TFRecord files in order or by index, as raw payloads or as parsed Examples.

use std::ops::Range;
use std::sync::Arc;

use super::decoder;
use super::detect::in_record;
use super::frame::{self, OVERHEAD};
use super::index::{FileIndex, path_hash};
use super::index_dir::{IndexDir, index_names};
use super::stream_reader::StreamReader;
use crate::io::Source;
use crate::io::cache::MAPPINGS;
use crate::io::fetch::Fetched;
use crate::records::batch::Batch;
use crate::records::counts::Counts;
use crate::records::example::Schema;
use crate::records::file::{RecordFile, scan_all};
use crate::records::gather::decode_in_tasks;
use crate::records::interface::{Located, Progress, Records, StreamItem};
use crate::runtime::cpu;
use crate::runtime::once::OnceCell;
use crate::{Cause, Error, Kind, Result};

/// How many records ahead to prefetch while parsing, so that cache misses overlap.
const LOOK_AHEAD: usize = 4;

pub struct TfRecords {
    files: Vec<Arc<RecordFile>>,
    schema: Option<Schema>,
    verify: bool,
    index: OnceCell<Index>,
}

struct Index {
    counts: Counts,
    files: Vec<FileIndex>,
}

impl Index {
    /// Ends the index at the first damage, since the numbers of later records are unknown.
    fn new(mut files: Vec<FileIndex>) -> Self {
        if let Some(damaged) = files.iter().position(|file| file.damage.is_some()) {
            files.truncate(damaged + 1);
        }
        let damage = files.last().and_then(|file| file.damage.clone());
        Self { counts: Counts::new(files.iter().map(FileIndex::count), damage), files }
    }
}

impl TfRecords {
    pub fn new(files: Vec<Arc<RecordFile>>, schema: Option<Schema>, verify: bool) -> Self {
        Self { files, schema, verify, index: OnceCell::default() }
    }

    /// Encodes each file's index, for `adopt_index` in a copy of this reader. Returns `None` if the files are
    /// not indexed yet, or are damaged.
    pub fn export_index(&self) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(index) = self.index.get().filter(|index| index.counts.total().is_ok()) else {
            return Ok(None);
        };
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
            self.index.set(Index::new(files));
        }
    }

    fn index(&self) -> Result<&Index> {
        self.index.get_or_make(|| self.index_files().map(Index::new))
    }

    fn index_files(&self) -> Result<Vec<FileIndex>> {
        // With more files than the cache keeps mapped, each mapping would be evicted before its records are
        // read. So small files are read into memory instead.
        let are_many = self.files.len() as u64 > MAPPINGS.capacity;
        let is_unmappable = are_many && !RecordFile::slowest_costs(&self.files).is_slow();
        let scan = |file: &RecordFile, set_bytes, with_crcs| {
            if is_unmappable && file.is_read_in_place() && file.source.container().is_none() {
                file.source.open_as_one_of_many()?;
            }
            FileIndex::scan(file, file.stream_for_scan(set_bytes)?, with_crcs)
        };
        let Some(folder) = self.files.first().and_then(|file| file.options.index_dir.as_ref()) else {
            return scan_all(&self.files, |_, file, set_bytes| scan(file, set_bytes, false));
        };
        let index_dir = IndexDir::new(folder);
        index_dir.list()?;
        let sources: Vec<&Source> = self.files.iter().map(|file| &*file.source).collect();
        let names = index_names(&sources)?;
        scan_all(&self.files, |position, file, set_bytes| {
            index_dir.load_or_make(file, names[position], || scan(file, set_bytes, true))
        })
    }

    /// Verifies and decodes the records at these positions.
    fn decode_task(&self, located: &[Located], fetched: &Fetched, positions: Range<usize>) -> Result<Batch> {
        let verified = positions.clone().map(|position| {
            if position + LOOK_AHEAD < positions.end {
                fetched.get(position + LOOK_AHEAD).iter().step_by(64).take(16).for_each(cpu::prefetch);
            }
            let (buffer, range) = fetched.place(position);
            let record = &buffer[range];
            verify_indexed(record, &located[position])?;
            Ok((record, buffer))
        });
        let (batch, failure) = decoder::decode(self.schema.as_ref(), verified, None);
        let Some(error) = failure else { return Ok(batch) };
        let failed = &located[positions.start + batch.len];
        Err(in_record(error, failed.file, failed.record, failed.range.start))
    }
}

#[inline]
fn verify_indexed(bytes: &[u8], located: &Located) -> Result<()> {
    let has_its_length = frame::parse_header(bytes).is_some_and(|len| len + OVERHEAD == located.size());
    let has_its_crc = located.indexed_crc.is_none_or(|indexed| bytes.ends_with(&indexed.to_le_bytes()));
    if !has_its_length || !has_its_crc {
        return Err(index_mismatch(located));
    }
    if located.verify { frame::verify_payload(bytes) } else { Ok(()) }
}

/// Makes the error for a record that does not match the index. If the index came from another file, this also
/// stores a correct one for the next reader.
#[cold]
fn index_mismatch(located: &Located) -> Error {
    let file = located.file;
    let Some(folder) = file.options.index_dir.as_ref().filter(|_| located.indexed_crc.is_some()) else {
        return err!(DataLoss, "its length is damaged, or the file has changed since it was indexed");
    };
    let index_again = || {
        let index = FileIndex::scan(file, file.stream()?, true)?;
        IndexDir::new(folder).store(&index, &file.source, path_hash(&file.source))?;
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

    fn expands(&self) -> bool {
        self.schema.as_ref().is_some_and(Schema::expands)
    }

    fn locate(&self, indices: &[u64]) -> Result<Vec<Located<'_>>> {
        let index = self.index()?;
        // With many files, each lookup is a cache miss. Two short loops let the misses overlap.
        let mut places = Vec::with_capacity(indices.len());
        for &number in indices {
            let (file, record) = index.counts.locate(number)?;
            cpu::prefetch_value(&index.files[file]);
            cpu::prefetch_value(&self.files[file]);
            places.push((file, record));
        }
        let mut located = Vec::with_capacity(indices.len());
        for (file, record) in places {
            cpu::prefetch_value::<RecordFile>(&self.files[file]);
            let FileIndex { offsets, payload_crcs, .. } = &index.files[file];
            let range = offsets[record as usize]..offsets[record as usize + 1];
            let indexed_crc = payload_crcs.get(record as usize).copied();
            located.push(Located {
                file: &self.files[file],
                record,
                range,
                indexed_crc,
                verify: self.verify,
                sample: None,
            });
        }
        Ok(located)
    }

    fn start_batch(&self, _: usize) -> Result<Batch> {
        let (batch, failure) = decoder::decode(self.schema.as_ref(), std::iter::empty(), None);
        failure.map_or(Ok(batch), Err)
    }

    fn decode(&self, located: &[Located], fetched: &Fetched, batch: &mut Batch, len: usize) -> Result<()> {
        decode_in_tasks(located, self.expands(), batch, len, |positions| {
            self.decode_task(located, fetched, positions)
        })
    }

    fn is_whole_files(&self) -> bool {
        true
    }

    fn read_next(
        &self,
        position: usize,
        progress: &mut Progress,
        salvage: bool,
    ) -> Result<Vec<Result<StreamItem>>> {
        let reader = StreamReader {
            file: &self.files[position],
            schema: self.schema.as_ref(),
            verify: self.verify,
            salvage,
        };
        reader.read_next(progress)
    }
}
