//! Checks each item against its format and against what was added before it.

use std::collections::HashMap;

use super::options::WriteOptions;
use crate::catalog::MAX_NAME_BYTES;
use crate::formats::package::PackageWriter;
use crate::formats::v2::BundleWriter;
use crate::formats::{Format, Item, safetensors, v1};
use crate::tensor::{DType, Dims, Region, RegionSet, check_shape};
use crate::{Context, Kind, Result};

/// What has been added so far.
#[derive(Default)]
pub struct Ledger(HashMap<String, (DType, Dims, Option<RegionSet>)>);

impl Ledger {
    pub fn admit_all<'a>(&mut self, items: Vec<Item<'a>>, options: WriteOptions) -> Result<Vec<Item<'a>>> {
        let admit = |mut item: Item<'a>| {
            self.admit(&mut item, options).map(|wanted| wanted.then_some(item)).transpose()
        };
        items.into_iter().filter_map(admit).collect()
    }

    /// Checks and notes an item. An empty slice, as an uneven split gives, is valid but not to be written.
    pub fn admit(&mut self, item: &mut Item, options: WriteOptions) -> Result<bool> {
        let len = item.name.len();
        ensure!(
            len <= MAX_NAME_BYTES,
            InvalidArgument,
            "a name of {len} bytes is over the limit of {MAX_NAME_BYTES}"
        );
        self.check(item, options).in_tensor(&item.name)?;
        let is_whole = item.region.is_whole(&item.shape);
        if item.shape.contains(&0) && !self.0.contains_key(&item.name) {
            // The first slice of an empty tensor stands for all of it.
            item.region = Region::whole(&item.shape);
        } else if item.region.elements() == 0 {
            return Ok(false);
        }
        let first = || (item.dtype, item.shape.clone(), (!is_whole).then(RegionSet::default));
        if let (.., Some(slices)) = self.0.entry(item.name.clone()).or_insert_with(first) {
            slices.push(item.region.clone());
        }
        Ok(true)
    }

    fn check(&self, item: &Item, options: WriteOptions) -> Result<()> {
        let Item { dtype, shape, region, .. } = item;
        check_shape(shape, *dtype).map_err(|error| error.with_kind(Kind::InvalidArgument))?;
        ensure!(
            region.is_within(shape),
            InvalidArgument,
            "slice {region} does not lie within the shape {shape:?}"
        );
        match options.format {
            Format::V1 => v1::check(item, options.tf_exact)?,
            Format::V2 => BundleWriter::check(item)?,
            Format::Package => PackageWriter::check(item, options.tf_exact)?,
            _ => safetensors::check(item)?,
        }
        let Some((known_dtype, known_shape, slices)) = self.0.get(&item.name) else { return Ok(()) };
        let agrees = (known_dtype, known_shape) == (dtype, shape);
        ensure!(
            agrees,
            InvalidArgument,
            "it was added as {known_dtype} {known_shape:?}, and now as {dtype} {shape:?}"
        );
        if region.elements() == 0 && !region.is_whole(shape) {
            return Ok(());
        }
        let whole = || err!(InvalidArgument, "it was already added in whole, so this would overlap");
        let slices = slices.as_ref().ok_or_else(whole)?;
        let clash = slices.find(region, |_, earlier| Some(earlier));
        clash.map_or(Ok(()), |earlier| Err(err!(InvalidArgument, "slice {region} overlaps slice {earlier}")))
    }
}
