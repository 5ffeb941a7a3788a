//! Fixed-length records: a header, a record every `hop` bytes, a footer. The file states none of these.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::files::scan_all;
use super::{Batch, Counts, Place, RecordFile, Records, STREAM_BYTES, STREAM_RECORDS, Step, Values};
use crate::io::{Compression, GZIP_MAGIC, Source};
use crate::memory::Buffer;
use crate::runtime::{cpu, parallel};
use crate::{Context, Result};

/// Bytes of a large gather that one thread takes at a time.
const TASK_BYTES: u64 = 2 << 20;
/// A gather asks for a record this many turns before it copies it, so that cache misses overlap.
const LOOK_AHEAD: usize = 4;
const PREFETCHED_BYTES: usize = 4096;

pub struct FixedLayout {
    pub record: u64,
    pub header: u64,
    pub footer: u64,
    /// Zero means that records are end to end and must fill the file.
    pub hop: u64,
    pub drop_partial: bool,
    /// The parts of a record that become columns.
    pub fields: Vec<Range<usize>>,
}

impl FixedLayout {
    fn stride(&self) -> u64 {
        if self.hop == 0 { self.record } else { self.hop }
    }

    /// How many records a file of `size` plain bytes has.
    fn count(&self, size: u64) -> Result<u64> {
        let Self { record, header, footer, .. } = *self;
        let body = size.checked_sub(header + footer).or(self.drop_partial.then_some(0));
        let body = body.ok_or_else(|| {
            err!(DataLoss, "{size} bytes are too few for a header of {header} and a footer of {footer}")
        })?;
        ensure!(
            self.hop > 0 || self.drop_partial || body % record == 0,
            DataLoss,
            "{size} bytes - {header} of header - {footer} of footer = {} records x {record} bytes + {} left over: \
             the sizes are wrong or the file is cut short (drop_partial=True ignores what is left over)",
            body / record,
            body % record
        );
        Ok(body.checked_sub(record).map_or(0, |room| room / self.stride() + 1))
    }
}

pub struct FixedRecords {
    files: Vec<RecordFile>,
    layout: FixedLayout,
    counts: OnceBox<Counts>,
}

impl FixedRecords {
    pub fn detect(source: &Arc<Source>) -> Result<Option<Compression>> {
        Ok((source.head(3)? == GZIP_MAGIC).then_some(Compression::Gzip))
    }

    /// Wrong sizes make every record wrong, so plain files are checked against them at once.
    pub fn new(files: Vec<RecordFile>, layout: FixedLayout) -> Result<Self> {
        let sizes = [layout.record, layout.header, layout.footer, layout.hop];
        ensure!(layout.record > 0, InvalidArgument, "a record must have at least one byte");
        ensure!(sizes.iter().all(|&size| size < 1 << 60), InvalidArgument, "a size is impossibly large");
        let is_inside = |field: &Range<usize>| field.start <= field.end && field.end as u64 <= layout.record;
        ensure!(layout.fields.iter().all(is_inside), InvalidArgument, "a field lies outside the record");
        for file in &files {
            if file.compression().in_file(file.path())?.is_none() {
                let explain = |error: crate::Error| match file.source.foreign_kind() {
                    Some(kind) => kind.explain(error),
                    None => error,
                };
                layout.count(file.source.size()?).map_err(explain).in_file(file.path())?;
            }
        }
        Ok(Self { files, layout, counts: OnceBox::new() })
    }

    /// Copies records into rows of `columns`.
    fn copy(&self, indices: &[u64], columns: &mut [&mut [u8]], scratch: &mut Vec<u8>) -> Result<()> {
        let layout = &self.layout;
        let place = |record: u64| layout.header + record * layout.stride();
        for group in self.counts()?.by_file(indices)?.chunk_by(|a, b| a.0 == b.0) {
            let Some(file) = group.first().and_then(|(file, ..)| self.files.get(*file)) else { continue };
            let handle = file.plain().and_then(Source::handle).in_file(file.path())?;
            let mapped = handle.as_slice().unwrap_or_default();
            let mut ahead = group.iter().map(|&(_, record, _)| place(record) as usize);
            let mut prefetch = || {
                let lines = ahead.next().and_then(|start| {
                    mapped.get(start..start + (layout.record as usize).min(PREFETCHED_BYTES))
                });
                lines.unwrap_or_default().iter().step_by(64).for_each(cpu::prefetch);
            };
            (0..LOOK_AHEAD).for_each(|_| prefetch());
            for &(_, record, row) in group {
                prefetch();
                let bytes = handle
                    .read_with(place(record)..place(record) + layout.record, scratch)
                    .in_file(file.path())?;
                for (field, column) in layout.fields.iter().zip(columns.iter_mut()) {
                    let slot = column.get_mut(row * field.len()..(row + 1) * field.len());
                    slot.zip(bytes.get(field.clone()))
                        .into_iter()
                        .for_each(|(slot, field)| slot.copy_from_slice(field));
                }
            }
        }
        Ok(())
    }

    /// Adds the stream's next record to `columns`, if there is one.
    fn take(&self, place: &mut Place, columns: &mut [Vec<u8>]) -> Result<bool> {
        let (layout, stream) = (&self.layout, &mut place.stream);
        if stream.position() == 0 {
            stream.skip(layout.header)?;
        }
        // Only looking past the record tells it from the footer.
        let (start, ahead) = (stream.position(), stream.peek(layout.record + layout.footer)?);
        if (ahead.len() as u64) < layout.record + layout.footer {
            return layout.count(start + ahead.len() as u64).map(|_| false);
        }
        for (field, column) in layout.fields.iter().zip(columns) {
            column.try_reserve(field.len())?;
            column.extend_from_slice(ahead.get(field.clone()).unwrap_or_default());
        }
        stream.skip(layout.stride()).map(|_| true)
    }
}

impl Records for FixedRecords {
    fn files(&self) -> &[RecordFile] {
        &self.files
    }

    #[inline]
    fn counts(&self) -> Result<&Counts> {
        self.counts.get_or_try_init(|| {
            let counts = scan_all(&self.files, |file, open| {
                let size = if file.compression()?.is_none() {
                    file.source.size()?
                } else {
                    open()?.skip(u64::MAX)?
                };
                self.layout.count(size)
            })?;
            Ok(Box::new(Counts::new(counts, None)))
        })
    }

    fn gather(&self, indices: &[u64]) -> Result<Batch> {
        // This also makes sure that the file, and not just the caller, vouches for the record's size.
        indices.iter().max().map(|&last| self.counts()?.locate(last)).transpose()?;
        let (fields, bytes) = (&self.layout.fields, self.layout.record.saturating_mul(indices.len() as u64));
        let allocate = |field: &Range<usize>| Buffer::recycled(field.len().saturating_mul(indices.len()));
        let mut columns = fields.iter().map(allocate).collect::<Result<Vec<_>>>()?;

        let mut unfilled: Vec<_> = columns.iter_mut().map(AsMut::as_mut).collect();
        let tasks = indices.chunks((TASK_BYTES / self.layout.record).max(1) as usize).map(|rows| {
            let shares = unfilled
                .iter_mut()
                .zip(fields)
                .map(|(rest, field)| rest.split_off_mut(..rows.len() * field.len()));
            (rows, shares.map(Option::unwrap_or_default).collect::<Vec<_>>())
        });
        parallel::map(tasks, bytes, |(rows, mut shares), scratch| self.copy(rows, &mut shares, scratch))?;
        Ok(Batch::flat(indices.len(), columns.into_iter().map(Values::Plain)))
    }

    fn read_on(&self, file: &RecordFile, place: &mut Place, _: bool) -> Result<Vec<Result<Step>>> {
        let (mut columns, mut len, mut failure) = (vec![Vec::new(); self.layout.fields.len()], 0, None);
        while len < STREAM_RECORDS && len as u64 * self.layout.record < STREAM_BYTES && !place.has_ended {
            match self.take(place, &mut columns) {
                Ok(true) => len += 1,
                ended => (place.has_ended, failure) = (true, ended.err()),
            }
        }
        place.record += len as u64;
        let failure = failure.map(|error| Err(error.in_file(file.path()).in_record(place.record)));
        Ok(std::iter::once(Ok(Step::Records(Batch::flat(
            len,
            columns.into_iter().map(|bytes| Values::Plain(bytes.into())),
        ))))
        .chain(failure)
        .collect())
    }
}
