//! Parses Examples straight into columns.
//!
//! An Example's entries come in any order, so the entries of a block of Examples are first sorted by column.
//! The block is then decoded one column at a time, which keeps branches predictable.
//!
//! A few columns are eager: they are decoded as soon as an Example is added. They are those that may be far
//! larger than the Example, so that parsing can stop in time, and those that a constraint reads.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::block::{Block, Example, column_at};
use super::block_column::BlockColumn;
use super::bulk::BulkDecoder;
use super::column_parser::ColumnParser;
use super::description::{Constraint, suggest_other_features};
use super::keys::KeyTable;
use super::row_set::MAX_ROWS;
use super::spec::Feature;
use crate::records::batch::Batch;
use crate::{Error, Result};

/// `Schema::sizes` holds each column's number of values for this many records.
const SIZED_RECORDS: usize = 256;

pub struct Schema {
    features: Vec<Feature>,
    /// Maps each feature's name to its position.
    keys: KeyTable,
    /// The positions of the eager columns, in order.
    eager: Vec<usize>,
    /// The positions of the other columns, in order.
    blockwise: Vec<usize>,
    /// Each column's number of values in the latest batch, scaled to `SIZED_RECORDS`. It lets the next batch
    /// be allocated once.
    sizes: Vec<AtomicUsize>,
    /// Each constraint, with the position of its feature.
    constraints: Vec<(usize, Constraint)>,
}

impl Schema {
    /// The features' names must be distinct.
    pub fn new(features: Vec<Feature>) -> Self {
        Self::with_constraints(features, Vec::new())
    }

    /// Makes the schema of a data set's description, which may have constraints.
    pub fn described(self, constraints: Vec<(usize, Constraint)>) -> Self {
        let mut features = self.features;
        features.iter_mut().for_each(Feature::set_described);
        Self::with_constraints(features, constraints)
    }

    fn with_constraints(features: Vec<Feature>, constraints: Vec<(usize, Constraint)>) -> Self {
        let mut keys = KeyTable::default();
        for feature in &features {
            keys.add(feature.name.as_bytes());
        }
        let mut constrained = HashSet::new();
        for (position, constraint) in &constraints {
            constrained.insert(*position);
            constrained.extend(constraint.other());
        }
        let is_eager = |position: &usize| {
            constrained.contains(position) || features.get(*position).is_some_and(Feature::expands)
        };
        let (eager, blockwise) = (0..features.len()).partition(is_eager);
        let sizes = features.iter().map(|_| AtomicUsize::new(0)).collect();
        Self { features, keys, eager, blockwise, sizes, constraints }
    }

    pub fn column_count(&self) -> usize {
        self.features.len()
    }

    /// Whether a batch may be far larger than its records.
    pub fn expands(&self) -> bool {
        self.features.iter().any(Feature::expands)
    }

    /// Parses Examples up to the first that fails, and returns that error too. The batch has the Examples
    /// before that one.
    ///
    /// It also stops, with no error, once the eager columns take more memory than `max_bytes`.
    pub fn parse<'e>(
        &self,
        examples: impl ExactSizeIterator<Item = Result<Example<'e>>>,
        max_bytes: Option<u64>,
    ) -> (Batch, Option<Error>) {
        let mut parser = Parser::new(self, examples.len());
        let failure = parser.add_all(examples, max_bytes).err();
        (parser.finish(), failure)
    }

    fn empty_block<'e>(&self, records: usize) -> Result<Block<'e>> {
        let mut columns = Vec::with_capacity(self.features.len());
        for (position, feature) in self.features.iter().enumerate() {
            let is_eager = self.eager.binary_search(&position).is_ok();
            let copied_kind = (feature.has_plain_lists() && !is_eager).then_some(feature.kind);
            columns.push(BlockColumn::new(copied_kind, feature.sequence, records.min(MAX_ROWS))?);
        }
        Ok(Block::new(columns))
    }
}

struct Parser<'a> {
    schema: &'a Schema,
    columns: Vec<ColumnParser<'a>>,
    /// The number of records that all the columns have.
    len: usize,
    decoder: BulkDecoder,
}

impl<'a> Parser<'a> {
    fn new(schema: &'a Schema, records: usize) -> Self {
        let mut columns = Vec::with_capacity(schema.features.len());
        for (feature, size) in schema.features.iter().zip(&schema.sizes) {
            let expected_values = size.load(Relaxed).saturating_mul(records) / SIZED_RECORDS;
            columns.push(ColumnParser::new(feature, records, expected_values));
        }
        Self { schema, columns, len: 0, decoder: BulkDecoder::default() }
    }

    fn add_all<'e>(
        &mut self,
        examples: impl ExactSizeIterator<Item = Result<Example<'e>>>,
        max_bytes: Option<u64>,
    ) -> Result<()> {
        let mut block = self.schema.empty_block(examples.len())?;
        let mut eager_bytes = 0;
        for example in examples {
            if let Err(error) = example.and_then(|example| self.add(&mut block, example)) {
                // A failure of an earlier Example comes first.
                self.decode(&mut block)?;
                return Err(error);
            }
            if let Some(max_bytes) = max_bytes {
                eager_bytes += self.take_eager_bytes();
                if eager_bytes > max_bytes {
                    break;
                }
            }
            if block.is_full() {
                self.decode(&mut block)?;
            }
        }
        if !block.examples.is_empty() {
            self.decode(&mut block)?;
        }
        Ok(())
    }

    /// Adds an Example to the block and to the eager columns. One that fails is not left in the block.
    fn add<'e>(&mut self, block: &mut Block<'e>, example: Example<'e>) -> Result<()> {
        let row = block.examples.len();
        let pushed = block.push(example, &self.schema.keys);
        let added = pushed.and_then(|()| self.decode_eager(block, row, example));
        added.inspect_err(|_| block.examples.truncate(row))
    }

    fn decode_eager(&mut self, block: &mut Block, row: usize, example: Example) -> Result<()> {
        for &position in &self.schema.eager {
            let found = column_at(&mut block.columns, position).last_row(row);
            column_at(&mut self.columns, position).append_row(found, example)?;
        }
        for (position, constraint) in &self.schema.constraints {
            self.apply(*position, constraint, self.len + row)?;
        }
        Ok(())
    }

    /// Appends the block to the columns that are not eager, up to the first Example that fails, and clears it.
    fn decode(&mut self, block: &mut Block) -> Result<()> {
        let mut failure = None;
        for &position in &self.schema.blockwise {
            let column = column_at(&mut self.columns, position);
            let entries = column_at(&mut block.columns, position);
            if let Err((row, error)) = column.append_block(entries, &block.examples, &mut self.decoder) {
                // A later column can now fail only in an earlier Example, and that failure then counts.
                block.examples.truncate(row);
                failure = Some(error);
            }
        }
        self.len += block.examples.len();
        block.clear();
        failure.map_or(Ok(()), Err)
    }

    fn apply(&mut self, position: usize, constraint: &Constraint, record: usize) -> Result<()> {
        let columns = match constraint.other() {
            Some(other) => self
                .columns
                .get_disjoint_mut([position, other])
                .ok()
                .map(|[own, other]| (own, Some(&other.column))),
            None => self.columns.get_mut(position).map(|own| (own, None)),
        };
        let Some((own, other)) = columns else { unreachable!("a constraint names features of its schema") };
        let applied = constraint.apply(&mut own.column, other, record);
        applied.map_err(|error| suggest_other_features(error.at(format!("feature {:?}", own.feature.name))))
    }

    /// Estimates the memory of the values that the eager columns have gained since the last call.
    fn take_eager_bytes(&mut self) -> u64 {
        let mut bytes = 0;
        for &position in &self.schema.eager {
            bytes += column_at(&mut self.columns, position).take_added_bytes();
        }
        bytes
    }

    /// Returns the batch of complete records. Drops whatever a failed one left in the columns.
    fn finish(self) -> Batch {
        let mut columns = Vec::with_capacity(self.columns.len());
        for (column, size) in self.columns.into_iter().zip(&self.schema.sizes) {
            let column = column.finish(self.len);
            if let Some(values) = (column.values.count() * SIZED_RECORDS).checked_div(self.len) {
                size.store(values, Relaxed);
            }
            columns.push(column);
        }
        Batch { len: self.len, columns }
    }
}
