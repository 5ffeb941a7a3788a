//! The files behind a set of records, and how many records each has.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::io::cache::MAX_INFLATED_BYTES;
use crate::io::{ALWAYS_INFLATED_BYTES, Compression, Source, Stream};
use crate::runtime::parallel;
use crate::store::paths;
use crate::{Context, Error, Kind, Result};

/// Finds a file's compression from its content.
pub type Detector = fn(&Arc<Source>) -> Result<Option<Compression>>;

pub struct RecordFile {
    pub source: Arc<Source>,
    /// The path as it was given, for keys.
    pub label: String,
    detect: Detector,
    content: OnceBox<(Option<Compression>, Arc<Source>)>,
}

/// The files that a path or a glob means, each with its label.
pub fn expand(given: &Path) -> Result<Vec<(PathBuf, String)>> {
    let literal = paths::absolute(given)?;
    if literal.exists() {
        return Ok(vec![(literal, given.display().to_string())]);
    }
    let here = std::env::current_dir().ok().filter(|_| given.is_relative());
    let label = |path: &Path| {
        here.as_ref().and_then(|here| path.strip_prefix(here).ok()).unwrap_or(path).display().to_string()
    };
    let files = paths::glob(given)?.into_iter().filter(|path| !path.is_dir());
    let files: Vec<_> = files.map(|path| (path.clone(), label(&path))).collect();
    if files.is_empty() { Err(paths::not_found(&literal)) } else { Ok(files) }
}

impl RecordFile {
    /// `compression` is "auto", which leaves it to `detect`, or "none", "gzip" or "zlib".
    pub fn new(source: Arc<Source>, label: String, compression: &str, detect: Detector) -> Result<Self> {
        let detect: Detector = match compression {
            "auto" => detect,
            "none" => |_| Ok(None),
            "gzip" => |_| Ok(Some(Compression::Gzip)),
            "zlib" => |_| Ok(Some(Compression::Zlib)),
            _ => {
                return Err(err!(
                    InvalidArgument,
                    "compression is \"auto\", None, \"gzip\" or \"zlib\", not {compression:?}"
                ));
            }
        };
        Ok(Self { source, label, detect, content: OnceBox::new() })
    }

    pub fn path(&self) -> &Path {
        self.source.path()
    }

    pub fn compression(&self) -> Result<Option<Compression>> {
        Ok(self.content()?.0)
    }

    /// The bytes for random access: the file's own, or all of them inflated.
    #[inline]
    pub fn plain(&self) -> Result<&Source> {
        Ok(&self.content()?.1)
    }

    pub fn stream(&self) -> Result<Stream> {
        Stream::new(&self.source, self.compression()?)
    }

    #[inline]
    fn content(&self) -> Result<&(Option<Compression>, Arc<Source>)> {
        self.content.get_or_try_init(|| {
            let compression = (self.detect)(&self.source)?;
            let plain = compression.map_or_else(
                || self.source.clone(),
                |kind| kind.inflated(&self.source, ALWAYS_INFLATED_BYTES),
            );
            Ok(Box::new((compression, plain)))
        })
    }
}

/// Applies `scan` to each file on all cores. It gets a function that opens the file's stream.
///
/// Random access usually follows a scan. So a set that is likely to fit the cache is inflated into
/// it now rather than twice, and a larger one streams by.
pub(super) fn scan_all<T: Send>(
    files: &[RecordFile],
    scan: impl Fn(&RecordFile, &dyn Fn() -> Result<Stream>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let bytes = files.iter().filter_map(|file| file.source.stamp()).map(|stamp| stamp.size).sum();
    parallel::map(files, bytes, |file, _| {
        let open = || {
            if bytes <= MAX_INFLATED_BYTES / 8 {
                match Stream::new(file.plain()?, None) {
                    // A stream still gives the records before the damage.
                    Err(error) if error.is_about_content() || error.kind == Kind::OutOfMemory => {}
                    opened => return opened,
                }
            }
            file.stream()
        };
        scan(file, &open).in_file(file.path())
    })
}

pub struct Counts {
    /// The number of each file's first record, and last the total.
    starts: Vec<u64>,
    /// What ended the count early. The records before it can still be read.
    damage: Option<Error>,
}

impl Counts {
    pub fn new(counts: impl IntoIterator<Item = u64>, damage: Option<Error>) -> Self {
        let ends = counts.into_iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        Self { starts: std::iter::once(0).chain(ends).collect(), damage }
    }

    /// The number of records before any damage.
    pub fn sound(&self) -> u64 {
        self.starts.last().copied().unwrap_or(0)
    }

    pub fn total(&self) -> Result<u64> {
        self.damage.clone().map_or(Ok(self.sound()), Err)
    }

    pub fn per_file(&self) -> Result<Vec<u64>> {
        self.total()?;
        Ok(self.starts.iter().zip(self.starts.iter().skip(1)).map(|(start, end)| end - start).collect())
    }

    /// As in Python, a negative index counts from the end.
    #[inline]
    pub fn resolve(&self, index: i64) -> Result<u64> {
        u64::try_from(index).or_else(|_| {
            let total = self.total()?;
            total.checked_add_signed(index).ok_or_else(|| out_of_range(index, total))
        })
    }

    /// A record's file, and its number there.
    #[inline]
    pub fn locate(&self, index: u64) -> Result<(usize, u64)> {
        if index >= self.sound() {
            return Err(out_of_range(index, self.total()?));
        }
        let file = self.starts.partition_point(|&start| start <= index) - 1;
        Ok((file, index - self.starts.get(file).copied().unwrap_or(0)))
    }

    /// The (file, record, position in `indices`) of each, grouped by file so that each is opened once.
    pub(super) fn by_file(&self, indices: &[u64]) -> Result<Vec<(usize, u64, usize)>> {
        let mut places = Vec::with_capacity(indices.len());
        for (row, &index) in indices.iter().enumerate() {
            let (file, record) = self.locate(index)?;
            places.push((file, record, row));
        }
        places.sort_by_key(|&(file, ..)| file);
        Ok(places)
    }
}

#[cold]
fn out_of_range(index: impl std::fmt::Display, total: u64) -> Error {
    err!(OutOfRange, "index {index} is out of range for {total} records")
}
