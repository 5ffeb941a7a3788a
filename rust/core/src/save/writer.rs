//! One writer for every format: checks what is added, hands it to the format, and publishes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::bundle;
use super::options::WriteOptions;
use super::placement::{check_target, file_path, is_v1, publish_bundle, publish_file, require_unused};
use super::spool::Spool;
use super::validate::Ledger;
use crate::formats::package::PackageWriter;
use crate::formats::v2::BundleWriter;
use crate::formats::{Format, Item, file_names as shards, safetensors, v1};
use crate::io::Output;
use crate::store::publish::Folder;
use crate::tensor::DType;
use crate::{Context, Error, Result};

/// Dropping it discards all that it wrote.
pub struct Writer {
    path: PathBuf,
    options: WriteOptions,
    ledger: Ledger,
    /// Gone once a write has failed, since the file may then hold part of a tensor.
    sink: Option<Sink>,
    /// For safetensors' `__metadata__`.
    pub metadata: Option<BTreeMap<String, String>>,
}

enum Sink {
    Bundle(BundleWriter),
    Package(PackageWriter),
    Spooled(Spool),
}

impl Writer {
    pub fn create(path: &Path, options: WriteOptions) -> Result<Self> {
        let path = check_target(path, options)?;
        let (shard, count) = options.shard.unwrap_or((0, 1));
        require_unused(&path, options)?;
        let sink = match options.format {
            Format::V2 => {
                Sink::Bundle(BundleWriter::create(&path, shard, count, options.durable, options.tf_exact)?)
            }
            Format::Package => {
                Sink::Package(PackageWriter::new(Output::create(&path, options.durable)?, options.tf_exact))
            }
            _ => Sink::Spooled(Spool::create(&file_path(&path, options))?),
        };
        Ok(Self { path, options, ledger: Ledger::default(), sink: Some(sink), metadata: None })
    }

    pub fn format(&self) -> Format {
        self.options.format
    }

    /// A refused item leaves the writer as it was.
    pub fn add(&mut self, mut item: Item) -> Result<()> {
        if !self.ledger.admit(&mut item, self.options).in_file(&self.path)? {
            return Ok(());
        }
        self.write(|sink| match sink {
            Sink::Bundle(bundle) => bundle.add(&item),
            Sink::Package(package) => package.add_tensor(&item),
            Sink::Spooled(spool) => spool.add(item),
        })
    }

    pub fn add_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let (mut item, format) =
            (Item::whole(name, DType::UINT8, &[bytes.len() as u64], bytes), self.options.format);
        ensure!(
            format == Format::Package,
            InvalidArgument,
            "add_bytes is for packages, and this is a {format}"
        );
        self.ledger.admit(&mut item, self.options).in_file(&self.path)?;
        self.write(|sink| if let Sink::Package(package) = sink { package.add_bytes(&item) } else { Ok(()) })
    }

    fn write(&mut self, action: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
        let mut sink = self.sink.take().ok_or_else(|| self.broken())?;
        action(&mut sink)?;
        self.sink = Some(sink);
        Ok(())
    }

    fn broken(&self) -> Error {
        err!(InvalidArgument, "an earlier write failed, so the writer was aborted").in_file(&self.path)
    }

    /// Adds the `last` items and publishes. Given at this point, they never need a spool.
    pub fn finish(mut self, last: Vec<Item>) -> Result<()> {
        let last = self.ledger.admit_all(last, self.options).in_file(&self.path)?;
        let (sink, bytes) =
            (self.sink.take().ok_or_else(|| self.broken())?, last.iter().map(Item::size).sum());
        let (path, options) = (&self.path, self.options);
        let staged = match sink {
            Sink::Bundle(mut bundle) => {
                bundle.reserve(bytes);
                last.iter().try_for_each(|item| bundle.add(item))?;
                return publish_bundle(bundle, path, options);
            }
            Sink::Package(mut package) => {
                package.reserve(bytes);
                last.iter().try_for_each(|item| package.add_tensor(item))?;
                package.finish().in_file(path)?
            }
            Sink::Spooled(spool) => {
                let mut items: Vec<Item> = spool.into_items()?;
                items.extend(last);
                let output = Output::create(&file_path(path, options), options.durable)?;
                match options.format {
                    Format::V1 => v1::write(output, &items).in_file(path)?,
                    _ => safetensors::write(output, &items, self.metadata).in_file(path)?,
                }
            }
        };
        if options.shard.is_none() {
            return publish_file(staged, path, options.format, options.durable);
        }
        let folder = Folder::lock(path, options.durable)?;
        require_unused(path, options)?;
        folder.publish(staged, &file_path(path, options))
    }

    /// Saves a checkpoint of `count` shards from one process. Unlike sharded writers, it may overwrite.
    pub fn save_shards(path: &Path, options: WriteOptions, items: Vec<Item>, count: u32) -> Result<()> {
        let path = check_target(path, WriteOptions { shard: Some((0, count)), ..options })?;
        let items = Ledger::default().admit_all(items, options).in_file(&path)?;
        let groups = balance(&items, count as usize);
        if options.format == Format::V2 {
            let mut bundle = BundleWriter::create(&path, 0, count, options.durable, options.tf_exact)?;
            for (number, group) in groups.into_iter().enumerate() {
                if number > 0 {
                    bundle.next_shard()?;
                }
                group.iter().try_for_each(|item| bundle.add(item))?;
            }
            return publish_bundle(bundle, &path, options);
        }

        let stage = |target: &Path, items| v1::write(Output::create(target, options.durable)?, items);
        let targets: Vec<_> = (0..count).map(|number| shards::path(&path, number, count)).collect();
        let staged = targets
            .iter()
            .zip(groups)
            .map(|(target, group)| stage(target, group))
            .collect::<Result<Vec<_>>>()?;
        // No single rename replaces one V1 set with another. A whole file at the prefix hides both meanwhile.
        if !shards::list(&path)?.is_empty() {
            publish_file(stage(&path, &items)?, &path, Format::V1, options.durable)?;
        }
        let folder = Folder::lock(&path, options.durable)?;
        staged.into_iter().zip(&targets).try_for_each(|(file, target)| file.publish(target))?;
        folder.sync()?;
        if is_v1(&path) {
            folder.remove(&path)?;
        }
        bundle::remove(&folder, &path)
    }

    /// Refuses what `add` would, without writing.
    pub fn check(mut item: Item, options: WriteOptions) -> Result<()> {
        Ledger::default().admit(&mut item, options).map(drop)
    }
}

/// Cuts items into `count` runs of about equal size.
fn balance<'a, 'b>(mut items: &'a [Item<'b>], count: usize) -> Vec<&'a [Item<'b>]> {
    let mut left: u64 = items.iter().map(Item::size).sum();
    let take_run = |runs_left: usize| {
        let (share, mut taken, mut len) = (left / runs_left as u64, 0, 0);
        for size in items.iter().map(Item::size) {
            if runs_left > 1 && len > 0 && (taken + size / 2 > share || items.len() - len < runs_left) {
                break;
            }
            (taken, len) = (taken + size, len + 1);
        }
        left -= taken;
        items.split_off(..len).unwrap_or_default()
    };
    (1..=count).rev().map(take_run).collect()
}
