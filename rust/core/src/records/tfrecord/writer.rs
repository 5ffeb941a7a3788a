//! Writes a TFRecord file, plain or as one compressed stream.

use flate2::{Compress, FlushCompress, Status};

use super::frame;
use crate::Result;
use crate::io::{Compression, Folder, Output};
use crate::store::{Condition, Location};

/// Dropping it discards all that it wrote. After an error it must be dropped.
pub struct TfRecordWriter {
    target: Location,
    durable: bool,
    output: Output,
    deflater: Option<Compress>,
    deflated: Vec<u8>,
}

impl TfRecordWriter {
    pub fn create(target: &Location, compression: Option<Compression>, durable: bool) -> Result<Self> {
        let level = flate2::Compression::default();
        let deflater = match compression {
            None => None,
            Some(Compression::Gzip) => Some(Compress::new_gzip(level, 15)),
            Some(Compression::Zlib) => Some(Compress::new(level, true)),
            Some(Compression::Snappy) => {
                return Err(err!(InvalidArgument, "snappy can be read but not written"));
            }
        };
        let output = Output::create(target, durable)?;
        Ok(Self { target: target.clone(), durable, output, deflater, deflated: vec![0; 64 << 10] })
    }

    pub fn write(&mut self, payload: &[u8]) -> Result<()> {
        frame::put(&mut |bytes| self.pass(bytes, FlushCompress::None), payload)
    }

    pub fn finish(mut self) -> Result<()> {
        self.pass(&[], FlushCompress::Finish)?;
        let staged = self.output.finish()?;
        Folder::lock(&self.target, self.durable)?.publish(staged, Condition::Always)
    }

    fn pass(&mut self, mut bytes: &[u8], flush: FlushCompress) -> Result<()> {
        let Some(deflater) = &mut self.deflater else { return self.output.write(bytes) };
        while !bytes.is_empty() || flush == FlushCompress::Finish {
            let read_before = deflater.total_in();
            let made_before = deflater.total_out();
            let status =
                deflater.compress(bytes, &mut self.deflated, flush).expect("the deflater is used rightly");
            bytes = &bytes[(deflater.total_in() - read_before) as usize..];
            self.output.write(&self.deflated[..(deflater.total_out() - made_before) as usize])?;
            if status == Status::StreamEnd {
                break;
            }
        }
        Ok(())
    }
}
