//! A writer of TFRecord files.

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use tensorpack_core::err;
use tensorpack_core::io::Compression;
use tensorpack_core::records::example::{self, List};
use tensorpack_core::records::tfrecord::TfRecordWriter;

use crate::arrays::Memory;
use crate::call::{Result, detached};
use crate::files::{PyLocation, closed};

/// The values of one feature.
pub enum FeatureValues {
    Unset,
    Bytes(Vec<PyBackedBytes>),
    Float32(Vec<f32>),
    Int64(Vec<i64>),
}

impl FeatureValues {
    /// `values` is a list of `bytes`, or a contiguous array of that `kind`.
    pub fn new(kind: &str, values: &Bound<PyAny>) -> Result<Self> {
        let memory = || Memory::of(values.cast().map_err(PyErr::from)?);
        Ok(match kind {
            "bytes" => Self::Bytes(values.extract()?),
            "float32" => Self::Float32(bytemuck::pod_collect_to_vec(memory()?.as_ref())),
            "int64" => Self::Int64(bytemuck::pod_collect_to_vec(memory()?.as_ref())),
            _ => Self::Unset,
        })
    }

    fn as_list(&self) -> List<'_> {
        match self {
            Self::Unset => List::Unset,
            Self::Bytes(all) => List::Bytes(all.iter().map(AsRef::as_ref).collect()),
            Self::Float32(values) => List::Float32(values),
            Self::Int64(values) => List::Int64(values),
        }
    }
}

#[pyclass(module = "tensorpack_rs._native")]
pub struct RecordWriter(Option<TfRecordWriter>);

#[pymethods]
impl RecordWriter {
    #[new]
    fn new(py: Python, target: &PyLocation, compression: &str, durable: bool) -> Result<Self> {
        let compression = match compression {
            "none" => None,
            "gzip" => Some(Compression::Gzip),
            "zlib" => Some(Compression::Zlib),
            _ => {
                return Err(err!(
                    InvalidArgument,
                    "compression is None, \"gzip\" or \"zlib\", not {compression:?}"
                )
                .into());
            }
        };
        detached(py, || TfRecordWriter::create(&target.0, compression, durable).map(Some).map(Self))
    }

    fn write(&mut self, py: Python, record: &[u8]) -> Result<()> {
        detached(py, || self.put(record))
    }

    /// Each feature is its name, its kind and its values.
    fn write_example(
        &mut self,
        py: Python,
        features: Vec<(PyBackedStr, PyBackedStr, Bound<PyAny>)>,
    ) -> Result<()> {
        let values =
            features.iter().map(|(name, kind, values)| Ok((&**name, FeatureValues::new(kind, values)?)));
        let values = values.collect::<Result<Vec<_>>>()?;
        detached(py, || {
            let lists = values.iter().map(|(name, values)| (*name, values.as_list())).collect();
            let record = example::try_encode(lists)?;
            self.put(&record)
        })
    }

    fn finish(&mut self, py: Python) -> Result<()> {
        detached(py, || self.0.take().ok_or_else(aborted)?.finish())
    }

    fn abort(&mut self, py: Python) {
        let writer = self.0.take();
        py.detach(|| drop(writer));
    }
}

impl RecordWriter {
    /// A failure may leave part of a record in the file, so it discards the writer.
    fn put(&mut self, record: &[u8]) -> tensorpack_core::Result<()> {
        let writer = self.0.as_mut().ok_or_else(aborted)?;
        writer.write(record).inspect_err(|_| self.0 = None)
    }
}

fn aborted() -> tensorpack_core::Error {
    closed().at("an earlier write failed")
}
