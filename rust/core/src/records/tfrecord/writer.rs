//! Writes records to one file, or to shards of a bounded size. Nothing appears before `finish`.

use super::file_writer::{FileWriter, Finished};
use super::publish::{Publication, publish_file, publish_shards};
use crate::Result;
use crate::formats::file_names::MAX_SHARDS;
use crate::io::Compression;
use crate::store::Location;
use crate::store::local::LocalStore;

pub struct WriterOptions {
    pub compression: Option<Compression>,
    pub durable: bool,
    /// With it the target is the base of shards, none of them larger unless one record is.
    pub max_bytes: Option<u64>,
    pub index_dir: Option<Location>,
}

/// Dropping it discards all that it wrote. After an error it must be dropped.
pub struct TfRecordWriter {
    target: Location,
    options: WriterOptions,
    full_shards: Vec<Finished>,
    file: FileWriter,
}

impl TfRecordWriter {
    pub fn create(target: &Location, options: WriterOptions) -> Result<Self> {
        if options.max_bytes.is_some() && target.name().is_empty() {
            let error = err!(InvalidArgument, "shards need a name to start with, not just a folder");
            return Err(error.in_file(target.path()));
        }
        if let Some(folder) = options.index_dir.as_ref().filter(|folder| folder.is_local()) {
            LocalStore.check_writable(folder.join("index").path())?;
        }
        let file = start_file(target, &options, 0)?;
        Ok(Self { target: target.clone(), options, full_shards: Vec::new(), file })
    }

    #[inline]
    pub fn write(&mut self, payload: &[u8]) -> Result<()> {
        if let Some(max_bytes) = self.options.max_bytes
            && !self.file.has_room(payload.len() as u64, max_bytes)?
        {
            self.next_shard()?;
        }
        self.file.write(payload)
    }

    fn next_shard(&mut self) -> Result<()> {
        let number = self.full_shards.len() + 1;
        if number + 1 >= MAX_SHARDS as usize {
            let error = err!(InvalidArgument, "a set must have under {MAX_SHARDS} shards: raise max_bytes");
            return Err(error.in_file(self.target.path()));
        }
        let next = start_file(&self.target, &self.options, number)?;
        let full = std::mem::replace(&mut self.file, next);
        self.full_shards.push(full.finish()?);
        Ok(())
    }

    /// Publishes the files, and says where they are.
    pub fn finish(mut self) -> Result<Vec<Location>> {
        let last = self.file.finish()?;
        let publication = Publication {
            target: &self.target,
            durable: self.options.durable,
            index_dir: self.options.index_dir.as_ref(),
        };
        if self.options.max_bytes.is_none() {
            publish_file(&publication, last)?;
            return Ok(vec![self.target]);
        }
        self.full_shards.push(last);
        publish_shards(&publication, self.full_shards)
    }
}

fn start_file(target: &Location, options: &WriterOptions, number: usize) -> Result<FileWriter> {
    let create = |place: &Location, durable| {
        FileWriter::create(place, options.compression, durable, options.index_dir.is_some())
    };
    if options.max_bytes.is_none() {
        return create(target, options.durable);
    }
    // A shard's name holds their count. A local file takes its name at the end, but an upload at the start.
    if target.is_local() {
        return create(&target.with_suffix(&format!("-{number:05}-of-N")), options.durable);
    }
    create(&Location::temporary_folder()?.join("tensorpack-shard"), false)
}
