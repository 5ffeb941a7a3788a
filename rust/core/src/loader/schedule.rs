//! Which records one rank gets at each step of an epoch.
//!
//! A position counts the records that all ranks together have been dealt. Saved loader states hold
//! one, so the order that it refers to may never change.

use std::ops::Range;

use super::permutation::{Permutation, derive_key};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tail {
    Pad,
    Drop,
    Uneven,
}

#[derive(Clone, Copy)]
pub struct ScheduleOptions {
    pub batch_size: u64,
    pub shuffle: bool,
    pub seed: u64,
    pub epoch: u64,
    pub window: Option<u64>,
    pub rank: u64,
    pub world_size: u64,
    pub tail: Tail,
    /// The position at which step 0 starts.
    pub start: u64,
}

pub struct Schedule {
    options: ScheduleOptions,
    total: u64,
    order: Order,
}

enum Order {
    /// All ranks deal from one order of all records.
    Global(Permutation),
    /// This rank's run of the shuffled files, which it goes through a window at a time.
    Windows(Vec<Window>),
}

struct Window {
    /// Within the rank's run.
    places: Range<u64>,
    /// A file's number and some of its records, after where these end within the window.
    parts: Vec<(u64, usize, Range<u64>)>,
    key: u64,
}

/// The `rank`th of `ranks` nearly equal runs of `0..len`. The first runs are the longer ones.
fn share(len: u64, rank: u64, ranks: u64) -> Range<u64> {
    let start = |rank: u64| len / ranks * rank + rank.min(len % ranks);
    start(rank)..start(rank + 1)
}

impl ScheduleOptions {
    fn permutation(&self, len: u64, key: u64) -> Permutation {
        if self.shuffle { Permutation::new(len, key) } else { Permutation::Identity }
    }

    fn windows(&self, counts: &[u64], size: usize) -> Vec<Window> {
        let firsts: Vec<u64> =
            counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect();
        let files = self.permutation(counts.len() as u64, derive_key(&[self.seed, self.epoch, 1]));
        let run = share(counts.iter().sum(), self.rank, self.world_size);
        let (mut parts, mut passed) = (Vec::new(), 0);
        for file in (0..counts.len() as u64).map(|place| files.at(place) as usize) {
            let Some((first, count)) = firsts.get(file).zip(counts.get(file)) else { continue };
            let (from, to) = (run.start.max(passed), run.end.min(passed + count));
            if from < to {
                parts.push((file, first + (from - passed)..first + (to - passed)));
            }
            passed += count;
        }
        let mut end = 0;
        let window = |(parts, number): (&[(usize, Range<u64>)], u64)| {
            let start = end;
            let place = |(file, records): &(usize, Range<u64>)| {
                end += records.end - records.start;
                (end - start, *file, records.clone())
            };
            let parts = parts.iter().map(place).collect();
            Window {
                places: start..end,
                parts,
                key: derive_key(&[self.seed, self.epoch, 2, self.rank, number]),
            }
        };
        parts.chunks(size).zip(0..).map(window).collect()
    }
}

impl Schedule {
    pub fn new(counts: &[u64], options: ScheduleOptions) -> Result<Self> {
        let (ScheduleOptions { batch_size, rank, world_size, start, .. }, total) =
            (options, counts.iter().sum());
        let is_valid = batch_size.checked_mul(world_size).is_some_and(|step| step > 0) && rank < world_size;
        ensure!(
            is_valid && options.window != Some(0),
            InvalidArgument,
            "bad batch_size, window, rank or world_size"
        );
        let is_reachable =
            start == total || start < total && (options.window.is_none() || start % world_size == 0);
        ensure!(
            is_reachable,
            InvalidArgument,
            "no step of an epoch of {total} records ends at position {start}"
        );
        let order = match options.window {
            None => Order::Global(options.permutation(total, derive_key(&[options.seed, options.epoch, 0]))),
            Some(size) => Order::Windows(options.windows(counts, size as usize)),
        };
        Ok(Self { options, total, order })
    }

    /// The number of batches that this rank gets.
    pub fn steps(&self) -> u64 {
        let (options, left) = (&self.options, self.total - self.options.start);
        let step = options.batch_size * options.world_size;
        let has_tail = match options.tail {
            Tail::Pad => left % step > 0,
            Tail::Drop => false,
            Tail::Uneven => left % step > options.rank,
        };
        left / step + u64::from(has_tail)
    }

    /// The records of this rank's batch at `step`, which is below `steps`.
    pub fn indices(&self, step: u64) -> Vec<u64> {
        let (places, is_short) = self.places(step);
        let mut indices = Vec::with_capacity((places.end - places.start) as usize + 1);
        let padding = self.options.rank % self.total.max(1);
        match &self.order {
            Order::Global(order) => {
                indices.extend(places.chain(is_short.then_some(padding)).map(|place| order.at(place)))
            }
            Order::Windows(windows) => {
                // The rank repeats its own last record, which is in a file that it has open.
                let repeated =
                    windows.last().filter(|_| is_short).map(|last| last.places.end - 1..last.places.end);
                for places in std::iter::once(places).chain(repeated) {
                    meeting(windows, &places).for_each(|window| self.pick(window, &places, &mut indices));
                }
                indices.extend((is_short && windows.is_empty()).then_some(padding));
            }
        }
        indices
    }

    /// The files of the windows that `step` draws from, each with the last step that may need it.
    pub fn open_files(&self, step: u64) -> Vec<(usize, u64)> {
        let (Order::Windows(windows), options) = (&self.order, &self.options) else { return Vec::new() };
        let files = |window: &Window| {
            let last_step = (window.places.end - options.start / options.world_size) / options.batch_size;
            window.parts.iter().map(|(_, file, _)| (*file, last_step)).collect::<Vec<_>>()
        };
        meeting(windows, &self.places(step).0).flat_map(files).collect()
    }

    /// This rank's places in its order at `step`, and whether one more record must pad them.
    fn places(&self, step: u64) -> (Range<u64>, bool) {
        let ScheduleOptions { batch_size, rank, world_size, start, .. } = self.options;
        let position = start.saturating_add(step.saturating_mul(batch_size * world_size)).min(self.total);
        let dealt = (self.total - position).min(batch_size * world_size);
        let own = share(dealt, rank, world_size);
        let (first, len) = (
            if self.options.window.is_some() { position / world_size } else { position + own.start },
            own.end - own.start,
        );
        (first..first + len, self.options.tail == Tail::Pad && len < dealt.div_ceil(world_size))
    }

    fn pick(&self, window: &Window, places: &Range<u64>, indices: &mut Vec<u64>) {
        let order = self.options.permutation(window.places.end - window.places.start, window.key);
        for place in places.start.max(window.places.start)..places.end.min(window.places.end) {
            let mixed = order.at(place - window.places.start);
            let part = window.parts.get(window.parts.partition_point(|(end, ..)| *end <= mixed));
            indices.extend(part.map(|(end, _, records)| records.end - (end - mixed)));
        }
    }
}

fn meeting<'a>(windows: &'a [Window], places: &Range<u64>) -> impl Iterator<Item = &'a Window> + use<'a> {
    let (first, end) = (windows.partition_point(|window| window.places.end <= places.start), places.end);
    windows.iter().skip(first).take_while(move |window| window.places.start < end)
}
