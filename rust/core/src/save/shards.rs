//! Saves a checkpoint of several shards from one process. Unlike sharded writers, it may overwrite.

use super::bundle::{self, NewBundle};
use super::options::WriteOptions;
use super::placement::{check_target, publish_bundle, publish_file, remove_v1};
use super::validate::Validator;
use crate::formats::file_names::{self, Shard};
use crate::formats::{Format, Item, v1};
use crate::io::{Folder, Listing, Output};
use crate::store::{Condition, Location};
use crate::{Context, Result};

pub fn save_shards(given: &Location, options: WriteOptions, items: Vec<Item>, count: u32) -> Result<()> {
    let target = check_target(given, WriteOptions { shard: Some((0, count)), ..options })?;
    let items = Validator::default().admit_all(items, options).in_file(target.path())?;
    let groups = balance(&items, count as usize);
    if options.format == Format::V1 {
        return save_v1(&target, options, &items, &groups);
    }
    let mut new = NewBundle::create(&target, count, options)?;
    for (number, group) in groups.into_iter().enumerate() {
        if number > 0 {
            new.writer.next_shard()?;
        }
        for item in group {
            new.writer.add(item)?;
        }
    }
    publish_bundle(new, &target, options)
}

fn save_v1(base: &Location, options: WriteOptions, items: &[Item], groups: &[&[Item]]) -> Result<()> {
    let stage = |file: &Location, items| v1::write(Output::create(file, options.durable)?, items);
    let mut staged = Vec::new();
    for (file, group) in file_names::all_shards(base, groups.len() as u32).iter().zip(groups) {
        staged.push(stage(file, group)?);
    }
    // No single rename replaces one V1 set with another. A whole file at the base hides both meanwhile.
    if !Shard::list(&Listing::new(false), base)?.is_empty() {
        publish_file(stage(base, items)?, base, Format::V1, options.durable)?;
    }
    let folder = Folder::lock(base, options.durable)?;
    for file in staged {
        file.publish(Condition::Always)?;
    }
    folder.sync()?;
    remove_v1(std::slice::from_ref(base))?;
    bundle::remove(&folder, base)
}

/// Cuts items into `count` runs of about equal size.
fn balance<'a, 'b>(mut items: &'a [Item<'b>], count: usize) -> Vec<&'a [Item<'b>]> {
    let mut bytes_left: u64 = items.iter().map(Item::size).sum();
    let mut runs = Vec::new();
    for runs_left in (1..=count).rev() {
        let share = bytes_left / runs_left as u64;
        let mut taken = 0;
        let mut len = 0;
        for size in items.iter().map(Item::size) {
            let is_full = taken + size / 2 > share;
            let starves_later_runs = items.len() - len < runs_left;
            if runs_left > 1 && len > 0 && (is_full || starves_later_runs) {
                break;
            }
            taken += size;
            len += 1;
        }
        bytes_left -= taken;
        let (run, rest) = items.split_at(len);
        runs.push(run);
        items = rest;
    }
    runs
}
