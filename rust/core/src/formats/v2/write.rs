//! Writes a bundle's data files as tensors arrive, and keeps their entries for the index.

use std::path::{Path, PathBuf};

use super::index::{self, Entries};
use crate::Result;
use crate::codec::strings::put_checked_length;
use crate::encoding::{crc, varint};
use crate::formats::file_names::{data_path, index_path};
use crate::formats::{Item, slices};
use crate::io::Output;
use crate::proto::BundleEntry;
use crate::store::publish::Staged;
use crate::tensor::{DType, Dims, shape_to_proto};

/// Enough for any element and any vector instruction.
const ALIGNMENT: usize = 64;

pub struct BundleWriter {
    prefix: PathBuf,
    durable: bool,
    tf_exact: bool,
    output: Output,
    shard: u32,
    count: u32,
    finished: Vec<Staged>,
    entries: Entries,
}

/// Complete data files, and the entries that describe them.
pub struct Bundle {
    pub prefix: PathBuf,
    pub data: Vec<Staged>,
    entries: Entries,
}

impl BundleWriter {
    /// Starts on shard `shard` of `count`.
    pub fn create(prefix: &Path, shard: u32, count: u32, durable: bool, tf_exact: bool) -> Result<Self> {
        let output = Output::create(&data_path(prefix, shard, count), durable)?;
        let (prefix, finished, entries) = (prefix.to_owned(), Vec::new(), Entries::new());
        Ok(Self { prefix, durable, tf_exact, output, shard, count, finished, entries })
    }

    pub fn check(item: &Item) -> Result<()> {
        let is_free = !item.name.is_empty() && !index::is_slice_key(item.name.as_bytes());
        ensure!(is_free, InvalidArgument, "a name in a V2 checkpoint cannot be empty or start with a NUL");
        Ok(())
    }

    pub fn reserve(&mut self, bytes: u64) {
        self.output.reserve(bytes);
    }

    pub fn add(&mut self, item: &Item) -> Result<()> {
        if !self.tf_exact {
            self.output.pad::<ALIGNMENT>()?;
        }
        let offset = self.output.position();
        let crc = if item.dtype == DType::STRING {
            self.write_strings(item)?
        } else {
            item.write(&mut self.output)?
        };
        let (dtype, shard, name) = (item.dtype.number(), self.shard as i32, item.name.as_bytes());
        let describe = |shape: &[u64]| BundleEntry {
            dtype,
            shape: Some(shape_to_proto(shape)),
            shard,
            ..Default::default()
        };
        let mut key = name.to_vec();
        if !item.region.is_whole(&item.shape) {
            let slice = slices::to_proto(&item.region, &item.shape);
            let parent = std::mem::replace(&mut key, slices::key(name, &slice));
            self.entries.entry(parent).or_insert_with(|| describe(&item.shape)).slices.push(slice);
        }
        let (size, masked_crc) = ((self.output.position() - offset) as i64, crc::mask(crc));
        let entry = BundleEntry {
            offset: offset as i64,
            size,
            masked_crc,
            ..describe(&Dims::from_iter(item.region.lens()))
        };
        self.entries.insert(key, entry);
        Ok(())
    }

    pub fn next_shard(&mut self) -> Result<()> {
        self.shard += 1;
        let next = Output::create(&data_path(&self.prefix, self.shard, self.count), self.durable)?;
        self.finished.push(std::mem::replace(&mut self.output, next).finish()?);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Bundle> {
        self.finished.push(self.output.finish()?);
        Ok(Bundle { prefix: self.prefix, data: self.finished, entries: self.entries })
    }

    /// The layout is described beside the reader, in `engine/strings.rs`.
    fn write_strings(&mut self, item: &Item) -> Result<u32> {
        let (mut stored, mut checked) = (Vec::new(), Vec::new());
        for len in item.lengths(0..item.region.elements()) {
            varint::put(&mut stored, len);
            put_checked_length(&mut checked, len, false);
        }
        let of_lengths = crc::of(&checked);
        let masked = crc::mask(of_lengths).to_le_bytes();
        stored.extend(masked);
        self.output.write(&stored)?;
        Ok(crc::combine(crc::extend(of_lengths, &masked), item.write(&mut self.output)?, item.size()))
    }
}

impl Bundle {
    /// An index of the entries that says there are `count` shards.
    pub fn stage_index(&self, count: u32, durable: bool) -> Result<Staged> {
        index::write(Output::create(&index_path(&self.prefix), durable)?, &self.entries, count)
    }
}
