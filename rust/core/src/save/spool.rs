//! Keeps added tensors on disk, for the formats whose header comes first and lists them all.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::formats::{Item, Payload};
use crate::io::{Output, ReadAt, Source, Visitor};
use crate::store::publish::Staged;

pub struct Spool {
    output: Output,
    /// Each item without its payload, and where that starts.
    items: Vec<(Item<'static>, u64)>,
}

struct Spooled {
    file: Arc<(Arc<Source>, Staged)>,
    start: u64,
}

impl Spool {
    pub fn create(target: &Path) -> Result<Self> {
        Ok(Self { output: Output::create(target, false)?, items: Vec::new() })
    }

    pub fn add(&mut self, item: Item) -> Result<()> {
        let start = self.output.position();
        item.write(&mut self.output)?;
        let Item { name, dtype, shape, region, offsets, .. } = item;
        self.items.push((Item { name, dtype, shape, region, offsets, payload: Box::new([]) }, start));
        Ok(())
    }

    /// The items, in order. The file goes when the last of them does.
    pub fn into_items(self) -> Result<Vec<Item<'static>>> {
        let staged = self.output.finish()?;
        // Not mapped, since mapped pages would count as the process's memory.
        let file = Arc::new((Source::file(staged.path(), false)?, staged));
        let attach =
            |(item, start)| Item { payload: Box::new(Spooled { file: file.clone(), start }), ..item };
        Ok(self.items.into_iter().map(attach).collect())
    }
}

impl Payload for Spooled {
    fn with_bytes(&self, range: Range<u64>, visit: Visitor) -> Result<()> {
        visit(&self.file.0.handle()?.read(self.start + range.start..self.start + range.end)?)
    }
}
