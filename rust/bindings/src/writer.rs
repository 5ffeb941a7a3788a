//! Writers of tensor files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tensorpack_core::err;
use tensorpack_core::formats::Format;
use tensorpack_core::save::{self, WriteOptions};
use tensorpack_core::store::paths;
use tensorpack_core::store::publish::{Folder, Staged};

use crate::arrays::{Array, Memory};
use crate::call::{Result, detached};
use crate::items::{ItemSpec, into_items};

#[pyclass(module = "tensorpack_rs._native")]
pub struct Writer(Option<save::Writer>);

pub fn closed() -> tensorpack_core::Error {
    err!(InvalidArgument, "the writer is closed")
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        format: &str,
        shard: Option<(u32, u32)>,
        durable: bool,
        tf_exact: bool,
    ) -> Result<Self> {
        let options = WriteOptions { format: Format::from_name(format)?, shard, durable, tf_exact };
        detached(py, || save::Writer::create(&path, options).map(Some).map(Self))
    }

    #[getter]
    fn is_checkpoint(&self) -> Result<bool> {
        Ok(self.0.as_ref().ok_or_else(closed)?.format().is_checkpoint())
    }

    fn add(&mut self, py: Python, item: ItemSpec) -> Result<()> {
        let (writer, item) = (self.0.as_mut().ok_or_else(closed)?, item.into_item()?);
        detached(py, || writer.add(item))
    }

    fn add_bytes(&mut self, py: Python, name: &str, data: Array) -> Result<()> {
        let (writer, data) = (self.0.as_mut().ok_or_else(closed)?, Memory::of(&data)?);
        detached(py, || writer.add_bytes(name, data.as_ref()))
    }

    /// Adds the `last` items and publishes.
    fn finish(
        &mut self,
        py: Python,
        last: Vec<ItemSpec>,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<()> {
        let (mut writer, last) = (self.0.take().ok_or_else(closed)?, into_items(last)?);
        writer.metadata = metadata;
        detached(py, || writer.finish(last))
    }

    fn abort(&mut self, py: Python) {
        let writer = self.0.take();
        py.detach(|| drop(writer));
    }
}

#[pyfunction]
pub fn save_shards(py: Python, path: PathBuf, format: &str, items: Vec<ItemSpec>, count: u32) -> Result<()> {
    let options =
        WriteOptions { format: Format::from_name(format)?, shard: None, durable: true, tf_exact: false };
    let items = into_items(items)?;
    detached(py, || save::Writer::save_shards(&path, options, items, count))
}

/// Refuses what a writer of `format` would.
#[pyfunction]
pub fn check_item(format: &str, item: ItemSpec) -> Result<()> {
    let options =
        WriteOptions { format: Format::from_name(format)?, shard: None, durable: false, tf_exact: false };
    Ok(save::Writer::check(item.into_item()?, options)?)
}

/// All-or-nothing publishing for a file that Python writes and syncs itself.
#[pyclass(module = "tensorpack_rs._native")]
pub struct StagedFile {
    staged: Option<Staged>,
    target: PathBuf,
}

#[pymethods]
impl StagedFile {
    #[new]
    fn new(target: PathBuf) -> Result<Self> {
        let target = paths::absolute(&target)?;
        Ok(Self { staged: Some(Staged::create(&target)?.0), target })
    }

    #[getter]
    fn path(&self) -> Result<OsString> {
        Ok(self.staged.as_ref().ok_or_else(closed)?.path().into())
    }

    fn publish(&mut self, py: Python) -> Result<()> {
        let staged = self.staged.take().ok_or_else(closed)?;
        detached(py, || Folder::lock(&self.target, true)?.publish(staged, &self.target))
    }

    fn abort(&mut self) {
        self.staged = None;
    }
}
