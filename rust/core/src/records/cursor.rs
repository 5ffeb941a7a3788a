//! Reads records in order, file after file, with no index and in constant memory.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Batch, Place, Records};
use crate::runtime::interrupt;
use crate::{Context, Error, Result};

pub enum Step {
    Records(Batch),
    /// Damage that salvaging has passed over.
    Lost(Error),
}

pub struct Cursor {
    records: Arc<dyn Records>,
    salvage: bool,
    file: usize,
    place: Option<Place>,
    /// An error waits here, behind the sound records that came before it.
    ready: VecDeque<Result<Step>>,
}

impl Cursor {
    pub fn new(records: Arc<dyn Records>, salvage: bool) -> Self {
        Self { records, salvage, file: 0, place: None, ready: VecDeque::new() }
    }

    /// An error ends the reading: the cursor must not be used after one.
    pub fn advance(&mut self) -> Result<Option<Step>> {
        while self.ready.is_empty() {
            interrupt::check()?;
            let Some(file) = self.records.files().get(self.file) else { return Ok(None) };
            let opened = match self.place.take() {
                Some(place) => Ok(place),
                None => file.stream().map(|stream| Place { stream, record: 0, wasted: 0, has_ended: false }),
            };
            let read = |mut place: Place| {
                let steps = self.records.read_on(file, &mut place, self.salvage)?;
                self.place = (!place.has_ended).then_some(place);
                Ok(steps)
            };
            match opened.and_then(read).in_file(file.path()) {
                Ok(steps) => self.ready.extend(steps),
                Err(error) if self.salvage && error.is_about_content() => {
                    self.ready.push_back(Ok(Step::Lost(error)))
                }
                Err(error) => return Err(error),
            }
            self.file += usize::from(self.place.is_none());
        }
        self.ready.pop_front().transpose()
    }
}
