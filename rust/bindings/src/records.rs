//! Readers of record files, of both kinds.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorpack_core::io::Source;
use tensorpack_core::records::example::{Feature, Kind, Schema, Survey};
use tensorpack_core::records::tfrecord::{self, TfRecords};
use tensorpack_core::records::{self, Batch, FixedLayout, FixedRecords, RecordFile, Step, Values};
use tensorpack_core::store::paths;

use crate::arrays::{Array, Memory};
use crate::call::{Result, detached, to_object};
use crate::columns::{self, Form};
use crate::record_writer::FeatureValues;
use crate::{PickledStamp, pickle_stamp, unpickle_stamp};

#[pyclass(frozen, module = "tensorpack_rs._native")]
pub struct Records {
    pub records: Arc<dyn records::Records>,
    /// The same reader, if it has an index to pickle.
    indexed: Option<Arc<TfRecords>>,
    forms: Option<Vec<Form>>,
}

/// A file as `resolve` found it: its path, its label in keys, and its stamp.
type File = (OsString, String, PickledStamp);
/// The name, kind, values a row, default, and whether it is a feature list.
type FeatureSpec<'py> = (String, String, Option<usize>, Option<Bound<'py, PyAny>>, bool);
/// The name, whether it is a feature list, its kinds, the records that have it, and its fewest and most values.
type Surveyed = (String, bool, Vec<&'static str>, u64, Option<(usize, usize)>);

fn open(
    files: Vec<File>,
    compression: &str,
    mmap: bool,
    detect: records::Detector,
) -> tensorpack_core::Result<Vec<RecordFile>> {
    let open = |(path, label, stamp): File| {
        RecordFile::new(
            Source::again(path.as_ref(), unpickle_stamp(stamp), mmap)?,
            label,
            compression,
            detect,
        )
    };
    files.into_iter().map(open).collect()
}

fn feature((name, kind, len, default, sequence): FeatureSpec) -> Result<Feature> {
    let default = default.map(|values| FeatureValues::new(&kind, &values)).transpose()?;
    Ok(Feature {
        name,
        kind: Kind::from_name(&kind)?,
        len,
        default: default.map(FeatureValues::into_values),
        sequence,
    })
}

#[pymethods]
impl Records {
    /// The files that these paths and globs mean now.
    #[staticmethod]
    fn resolve(py: Python, paths: Vec<PathBuf>) -> Result<Vec<File>> {
        detached(py, || {
            let mut files = Vec::new();
            for given in &paths {
                for (path, label) in records::expand(given)? {
                    let stamp = pickle_stamp(Source::file(&path, false)?.stamp());
                    files.push((path.into(), label, stamp));
                }
            }
            Ok(files)
        })
    }

    /// `sizes` are those of a record, the header, the footer and the hop. A field is its bounds in a record.
    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are the options of FixedLengthRecords")]
    fn fixed(
        py: Python,
        files: Vec<File>,
        compression: &str,
        mmap: bool,
        sizes: (u64, u64, u64, u64),
        drop_partial: bool,
        fields: Vec<(usize, usize)>,
        forms: Vec<Form>,
    ) -> Result<Self> {
        let ((record, header, footer, hop), fields) =
            (sizes, fields.into_iter().map(|(start, end)| start..end));
        let layout = FixedLayout { record, header, footer, hop, drop_partial, fields: fields.collect() };
        let records = detached(py, || {
            FixedRecords::new(open(files, compression, mmap, FixedRecords::detect)?, layout)
        })?;
        Ok(Self { records: Arc::new(records), indexed: None, forms: Some(forms) })
    }

    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are the options of TFRecords")]
    fn tfrecord(
        py: Python,
        files: Vec<File>,
        compression: &str,
        mmap: bool,
        verify: bool,
        index_dir: Option<PathBuf>,
        features: Option<Vec<FeatureSpec>>,
        forms: Option<Vec<Form>>,
    ) -> Result<Self> {
        let features =
            features.map(|specs| specs.into_iter().map(feature).collect::<Result<_>>()).transpose()?;
        let index_dir = index_dir.as_deref().map(paths::absolute).transpose()?;
        let files = detached(py, || open(files, compression, mmap, tfrecord::detect))?;
        let records = Arc::new(TfRecords::new(files, features.map(Schema::new), verify, index_dir));
        Ok(Self { records: records.clone(), indexed: Some(records), forms })
    }

    fn export_index(&self, py: Python) -> Option<Vec<Vec<u8>>> {
        py.detach(|| self.indexed.as_ref()?.export_index())
    }

    fn adopt_index(&self, py: Python, index: Vec<Bound<pyo3::types::PyBytes>>) {
        let index: Vec<_> = index.iter().map(|encoded| encoded.as_bytes()).collect();
        py.detach(|| self.indexed.iter().for_each(|records| records.adopt_index(&index)));
    }

    fn count(&self, py: Python) -> Result<u64> {
        detached(py, || self.records.counts()?.total())
    }

    fn counts(&self, py: Python) -> Result<Vec<u64>> {
        detached(py, || self.records.counts()?.per_file())
    }

    /// The size on disk of the files that are compressed.
    fn compressed_bytes(&self, py: Python) -> Result<u64> {
        let size = |file: &RecordFile| if file.compression()?.is_some() { file.source.size() } else { Ok(0) };
        detached(py, || self.records.files().iter().map(size).sum())
    }

    fn key(&self, py: Python, index: i64) -> Result<String> {
        detached(py, || self.records.key(self.records.counts()?.resolve(index)?))
    }

    /// `indices` is a contiguous array of int64.
    fn gather<'py>(&self, py: Python<'py>, indices: Array) -> Result<Bound<'py, PyList>> {
        let indices = Memory::of(&indices)?;
        let batch = detached(py, || {
            let (counts, given) = (self.records.counts()?, indices.as_ref().as_chunks().0);
            let mut resolved = Vec::new();
            resolved.try_reserve_exact(given.len())?;
            for index in given {
                resolved.push(counts.resolve(i64::from_le_bytes(*index))?);
            }
            self.records.gather(&resolved)
        })?;
        self.to_python(py, batch)
    }

    /// Salvages raw records without handing them out. Gives their count, the damage and, if asked to
    /// `describe` them, how many are no Example and what the others hold.
    #[expect(clippy::type_complexity, reason = "it is a Python tuple")]
    fn survey(&self, py: Python, describe: bool) -> Result<(u64, Vec<Py<PyAny>>, u64, Vec<Surveyed>)> {
        let (mut survey, mut count, mut damage) = (Survey::default(), 0, Vec::new());
        detached(py, || {
            let mut cursor = records::Cursor::new(self.records.clone(), true);
            while let Some(step) = cursor.advance()? {
                match step {
                    Step::Lost(error) => damage.push(error),
                    Step::Records(Batch { len, columns }) => {
                        count += len as u64;
                        if let Some(Values::Bytes(payloads)) =
                            columns.first().filter(|_| describe).map(|at| &at.values)
                        {
                            payloads.iter().for_each(|payload| survey.add(payload));
                        }
                    }
                }
            }
            Ok(())
        })?;
        let features = survey.features.into_iter().map(|((sequence, name), seen)| {
            (name, sequence, seen.kinds.into_iter().map(Kind::name).collect(), seen.records, seen.lengths)
        });
        let damage = damage.into_iter().map(|error| to_object(py, error)).collect();
        Ok((count, damage, survey.others, features.collect()))
    }
}

impl Records {
    pub fn to_python<'py>(&self, py: Python<'py>, batch: Batch) -> Result<Bound<'py, PyList>> {
        columns::to_python(py, batch, self.forms.as_deref())
    }
}

/// Reads in order.
#[pyclass(module = "tensorpack_rs._native")]
pub struct Cursor {
    cursor: records::Cursor,
    records: Py<Records>,
}

#[pymethods]
impl Cursor {
    #[new]
    fn new(records: Py<Records>, salvage: bool) -> Self {
        Self { cursor: records::Cursor::new(records.get().records.clone(), salvage), records }
    }

    /// A batch and its length, an error that salvaging has passed, or nothing at the end.
    fn advance(&mut self, py: Python) -> Result<Option<Py<PyAny>>> {
        Ok(match detached(py, || self.cursor.advance())? {
            Some(Step::Records(batch)) => {
                Some((batch.len, self.records.get().to_python(py, batch)?).into_py_any(py)?)
            }
            Some(Step::Lost(error)) => Some(to_object(py, error)),
            None => None,
        })
    }
}
