//! Writes a bundle's data files as tensors arrive, and keeps their entries for the index.

use super::index::{self, Entries};
use crate::Result;
use crate::codec::strings::put_checked_length;
use crate::encoding::{crc, varint};
use crate::formats::{Item, file_names, slices};
use crate::io::{Output, Staged};
use crate::proto::BundleEntry;
use crate::store::Location;
use crate::tensor::{DType, Dims, shape_to_proto};

/// Enough for any element and any vector instruction.
const ALIGNMENT: usize = 64;

pub struct BundleWriter {
    prefix: Location,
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
    pub prefix: Location,
    pub data: Vec<Staged>,
    entries: Entries,
}

impl BundleWriter {
    /// Starts on shard `shard` of `count`.
    pub fn create(prefix: &Location, shard: u32, count: u32, durable: bool, tf_exact: bool) -> Result<Self> {
        Ok(Self {
            prefix: prefix.clone(),
            durable,
            tf_exact,
            output: Output::create(&file_names::data(prefix, shard, count), durable)?,
            shard,
            count,
            finished: Vec::new(),
            entries: Entries::new(),
        })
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
        let mut entry = self.describe(item, &Dims::from_iter(item.region.lens()));
        if item.dtype == DType::STRING {
            entry.masked_crc = crc::mask(self.write_strings(item)?);
        } else {
            let crcs = item.write(&mut self.output)?;
            entry.masked_crc = crc::mask(crcs.total());
            entry.blocks = crcs.to_proto().filter(|_| !self.tf_exact).map(Box::new);
        }
        entry.offset = offset as i64;
        entry.size = (self.output.position() - offset) as i64;

        let name = item.name.as_bytes();
        if item.region.is_whole(&item.shape) {
            self.entries.insert(name.to_vec(), entry);
            return Ok(());
        }
        let slice = slices::to_proto(&item.region, &item.shape);
        self.entries.insert(slices::key(name, &slice), entry);
        let whole = self.describe(item, &item.shape);
        self.entries.entry(name.to_vec()).or_insert(whole).slices.push(slice);
        Ok(())
    }

    pub fn next_shard(&mut self) -> Result<()> {
        self.shard += 1;
        let next = Output::create(&file_names::data(&self.prefix, self.shard, self.count), self.durable)?;
        self.finished.push(std::mem::replace(&mut self.output, next).finish()?);
        Ok(())
    }

    /// Ends with the present shard.
    pub fn finish(mut self) -> Result<Bundle> {
        self.finished.push(self.output.finish()?);
        Ok(Bundle { prefix: self.prefix, data: self.finished, entries: self.entries })
    }

    /// Ends with the last shard of the count. Those that remain are empty.
    pub fn finish_all(mut self) -> Result<Bundle> {
        while self.shard + 1 < self.count {
            self.next_shard()?;
        }
        self.finish()
    }

    fn describe(&self, item: &Item, shape: &[u64]) -> BundleEntry {
        let shape = Some(shape_to_proto(shape));
        BundleEntry { dtype: item.dtype.number(), shape, shard: self.shard as i32, ..Default::default() }
    }

    /// The layout is described beside the reader, in `engine/strings.rs`.
    fn write_strings(&mut self, item: &Item) -> Result<u32> {
        let mut stored = Vec::new();
        let mut checked = Vec::new();
        for len in item.lengths(0..item.region.elements()) {
            varint::put(&mut stored, len);
            put_checked_length(&mut checked, len, false);
        }
        let of_lengths = crc::of(&checked);
        let masked = crc::mask(of_lengths).to_le_bytes();
        stored.extend(masked);
        self.output.write(&stored)?;
        let of_strings = item.write(&mut self.output)?.total();
        Ok(crc::combine(crc::extend(of_lengths, &masked), of_strings, item.size()))
    }
}

impl Bundle {
    /// An index of the entries that says there are `count` shards.
    pub fn stage_index(&self, target: &Location, count: u32, durable: bool) -> Result<Staged> {
        index::write(Output::create(target, durable)?, &self.entries, count)
    }
}
