//! Writes a TFRecord file, plain or as one compressed stream.

use std::path::{Path, PathBuf};

use flate2::{Compress, FlushCompress, Status};

use super::frame;
use crate::Result;
use crate::io::{Compression, Output};
use crate::store::paths;
use crate::store::publish::Folder;

/// Dropping it discards all that it wrote. After an error it must be dropped.
pub struct TfRecordWriter {
    path: PathBuf,
    durable: bool,
    output: Output,
    deflater: Option<Compress>,
    deflated: Vec<u8>,
}

impl TfRecordWriter {
    pub fn create(path: &Path, compression: Option<Compression>, durable: bool) -> Result<Self> {
        let (path, level) = (paths::absolute(path)?, flate2::Compression::default());
        let deflater = compression.map(|compression| match compression {
            Compression::Gzip => Compress::new_gzip(level, 15),
            Compression::Zlib => Compress::new(level, true),
        });
        Ok(Self {
            output: Output::create(&path, durable)?,
            path,
            durable,
            deflater,
            deflated: vec![0; 64 << 10],
        })
    }

    pub fn write(&mut self, payload: &[u8]) -> Result<()> {
        frame::put(&mut |bytes| self.pass(bytes, FlushCompress::None), payload)
    }

    pub fn finish(mut self) -> Result<()> {
        self.pass(&[], FlushCompress::Finish)?;
        let staged = self.output.finish()?;
        Folder::lock(&self.path, self.durable)?.publish(staged, &self.path)
    }

    fn pass(&mut self, mut bytes: &[u8], flush: FlushCompress) -> Result<()> {
        let Some(deflater) = &mut self.deflater else { return self.output.write(bytes) };
        while !bytes.is_empty() || flush == FlushCompress::Finish {
            let before = (deflater.total_in(), deflater.total_out());
            let status = deflater.compress(bytes, &mut self.deflated, flush);
            let status = status.map_err(|error| crate::Error::io(&self.path, error))?;
            bytes = bytes.get((deflater.total_in() - before.0) as usize..).unwrap_or_default();
            self.output
                .write(self.deflated.get(..(deflater.total_out() - before.1) as usize).unwrap_or_default())?;
            if status == Status::StreamEnd {
                break;
            }
        }
        Ok(())
    }
}
