//! Carries out plans for numbers: checks, decodes and copies, on all cores.
//!
//! A task is a range of one piece's elements. It is handled a cache-sized chunk at a time, so that
//! checksumming and copying cross main memory once between them.

use std::collections::HashSet;
use std::ops::Range;

use super::plan::{Part, Plan};
use crate::Result;
use crate::catalog::{Encoding, Entry, Mark, Stored};
use crate::codec::values;
use crate::encoding::crc;
use crate::io::{CHUNK_BYTES, Checksum, Handle, TASK_BYTES, verify_all};
use crate::memory::pages;
use crate::runtime::cpu;
use crate::runtime::parallel::{self, chunks};
use crate::tensor::{DType, Destination, Window};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verify {
    Never,
    /// Fastest. After a failure the result holds bad bytes, so it must be thrown away.
    WhileCopying,
    BeforeCopying,
}

struct Task<'a> {
    entry: &'a Entry,
    part: &'a Part<'a>,
    destination: &'a Destination<'a>,
    elements: Range<u64>,
    /// The checksum that this task and its neighbours compute as they copy.
    fused: Option<&'a Checksum>,
    pages: Pages,
}

/// What the results' memory is like, which decides the fastest way to write it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pages {
    /// Not yet touched. The system zeroes each page, which leaves it in the cache.
    New,
    Used,
    /// In use, and too many for the cache to hold.
    Cold,
}

const COLD_FROM_BYTES: usize = 64 << 20;

/// Fills each newly allocated buffer, which has its plan's size.
pub fn fill(plans: &[Plan], buffers: Vec<&mut [u8]>, verify: Verify) -> Result<()> {
    carry_out(plans, buffers, verify, Pages::New)
}

/// Like `fill`, for buffers that have been in use.
pub fn refill(plans: &[Plan], buffers: Vec<&mut [u8]>, verify: Verify) -> Result<()> {
    let is_cold = buffers.iter().map(|buffer| buffer.len()).sum::<usize>() >= COLD_FROM_BYTES;
    carry_out(plans, buffers, verify, if is_cold { Pages::Cold } else { Pages::Used })
}

fn carry_out(plans: &[Plan], buffers: Vec<&mut [u8]>, verify: Verify, pages: Pages) -> Result<()> {
    let mut destinations = Vec::with_capacity(buffers.len());
    for (plan, buffer) in plans.iter().zip(buffers) {
        let size = plan.entry.dtype.size();
        ensure!(
            size > 0 && buffer.len() as u64 == plan.elements() * size,
            InvalidArgument,
            "wrong size of result"
        );
        // Even a caller's buffer may be untouched, as after `torch.empty`.
        pages::advise_huge_pages(buffer);
        destinations.push(Destination::new(buffer, size));
    }

    let (mut tasks, mut separate, mut bytes) = (Vec::with_capacity(plans.len()), Vec::new(), 0u64);
    for (plan, destination) in plans.iter().zip(&destinations) {
        for part in &plan.parts {
            let pending = part.stored.pending().filter(|_| verify != Verify::Never);
            let fused =
                pending.filter(|checksum| verify == Verify::WhileCopying && can_fuse(part.stored, checksum));
            if pending.is_some() && fused.is_none() {
                separate.push((plan.entry, part.stored));
            }
            let (entry, size) = (plan.entry, plan.entry.dtype.size());
            let span = if fused.is_some() { 0..part.elements } else { part.overlap.span() };
            let touched = size * if fused.is_some() { part.elements } else { part.overlap.elements() };
            let is_divisible = !matches!(part.stored.encoding, Encoding::Message { .. });
            let count = if is_divisible { touched.div_ceil(TASK_BYTES) } else { 1 };
            let ranges = chunks(span.clone(), (span.end - span.start).div_ceil(count.max(1)));
            tasks.extend(ranges.map(|elements| Task { entry, part, destination, elements, fused, pages }));
            bytes = bytes.saturating_add(touched);
        }
    }

    verify_pieces(&separate)?.into_iter().collect::<Result<()>>()?;
    for task in &tasks {
        task.part.stored.blame(&task.entry.name, task.part.stored.marks(task.part.elements))?;
    }
    let crcs = parallel::map(&tasks, bytes, |task, scratch| {
        task.part.stored.blame(&task.entry.name, task.run(scratch))
    })?;

    let mut so_far = 0;
    for (task, crc) in tasks.iter().zip(crcs) {
        let Some(checksum) = task.fused else { continue };
        let covered = task.checked_range(checksum);
        so_far = if task.elements.start == 0 {
            crc
        } else {
            crc::combine(so_far, crc, covered.end - covered.start)
        };
        if task.elements.end == task.part.elements {
            task.part.stored.blame(&task.entry.name, checksum.settle(so_far))?;
        }
    }
    Ok(())
}

/// A V1 block of many small pieces is better verified once than by each of them.
fn can_fuse(stored: &Stored, checksum: &Checksum) -> bool {
    matches!(stored.encoding, Encoding::Plain | Encoding::BigEndian)
        && (checksum.range == stored.range || stored.size() >= CHUNK_BYTES)
}

/// Verifies the pending checksums of these pieces, each once, and gives the verdicts.
pub(super) fn verify_pieces(pieces: &[(&Entry, &Stored)]) -> Result<Vec<Result<()>>> {
    let mut seen = HashSet::new();
    let pending = pieces.iter().filter_map(|&(entry, stored)| Some((entry, stored, stored.pending()?)));
    let distinct: Vec<_> =
        pending.filter(|(.., checksum)| seen.insert(std::ptr::from_ref(*checksum))).collect();
    let checksums: Vec<_> =
        distinct.iter().map(|&(_, stored, checksum)| (&*stored.source, checksum)).collect();
    let verdicts = verify_all(&checksums)?.into_iter().zip(distinct);
    Ok(verdicts.map(|(verdict, (entry, stored, _))| stored.blame(&entry.name, verdict)).collect())
}

impl Task<'_> {
    /// Returns the CRC of `checked_range` if the task is fused.
    fn run(&self, scratch: &mut Vec<u8>) -> Result<u32> {
        let (stored, dtype) = (self.part.stored, self.entry.dtype);
        let handle = stored.source.handle()?;
        match stored.encoding {
            Encoding::Plain | Encoding::BigEndian => return self.copy_plain(&handle, scratch),
            Encoding::Varints(_) => {
                self.decode_varints(&handle, stored.marks(self.part.elements)?, scratch)?
            }
            Encoding::Message { padded } => {
                self.decode_message(handle.read_with(stored.range.clone(), scratch)?, padded)?
            }
            _ => return Err(err!(DataLoss, "the stored bytes are not {dtype} values")),
        }
        Ok(0)
    }

    #[allow(unsafe_code)]
    fn window(&self, elements: Range<u64>) -> Window<'_> {
        let elements = elements.start.max(self.elements.start)..elements.end.min(self.elements.end);
        // SAFETY: a plan's parts are of disjoint pieces under one selection (`pieces_meeting` refuses
        // overlaps), `carry_out` cuts each part into tasks of disjoint ranges, the window is clipped to
        // this task's range just above, and a task drops each window before it makes the next.
        unsafe { self.destination.window(&self.part.overlap, elements) }
    }

    fn byte_range(&self, elements: &Range<u64>) -> Range<u64> {
        let (start, size) = (self.part.stored.range.start, self.entry.dtype.size());
        start + elements.start * size..start + elements.end * size
    }

    /// This task's share of a checksum. The first and last take what lies around the piece.
    fn checked_range(&self, checksum: &Checksum) -> Range<u64> {
        let own = self.byte_range(&self.elements);
        let start = if self.elements.start == 0 { checksum.range.start } else { own.start };
        start..if self.elements.end == self.part.elements { checksum.range.end } else { own.end }
    }

    fn copy_plain(&self, handle: &Handle, scratch: &mut Vec<u8>) -> Result<u32> {
        let (dtype, own) = (self.entry.dtype, self.byte_range(&self.elements));
        let checked = self.fused.map_or(own.clone(), |checksum| self.checked_range(checksum));
        let big_endian = matches!(self.part.stored.encoding, Encoding::BigEndian);
        let mut crc = handle.extend_crc(0, checked.start..own.start, scratch)?;
        let mut note = |bytes: &[u8]| crc = if self.fused.is_some() { crc::extend(crc, bytes) } else { 0 };

        for chunk in chunks(self.elements.clone(), CHUNK_BYTES / dtype.size()) {
            let mut window = self.window(chunk.clone());
            if let Some(out) = window.contiguous() {
                if self.pages == Pages::New {
                    pages::populate(out);
                }
                if handle.as_slice().is_some() {
                    // The checksum reads several streams at once, and so fetches from memory faster.
                    let bytes = handle.read_with(self.byte_range(&chunk), scratch)?;
                    note(bytes);
                    if self.pages == Pages::Cold {
                        cpu::copy_past_cache(bytes, out)
                    } else {
                        out.copy_from_slice(bytes)
                    }
                } else {
                    handle.read_into(self.byte_range(&chunk).start, out)?;
                    note(out);
                }
                normalize(dtype, big_endian, out);
                continue;
            }
            let must_trim = self.fused.is_none() && handle.as_slice().is_none();
            let needed = if must_trim { self.part.overlap.span_within(&chunk) } else { chunk };
            let bytes = handle.read_with(self.byte_range(&needed), scratch)?;
            note(bytes);
            if big_endian || dtype.value_mask().is_some() {
                let mut native = bytes.to_vec();
                normalize(dtype, big_endian, &mut native);
                window.scatter(&native, needed.start);
            } else {
                window.scatter(bytes, needed.start);
            }
        }
        handle.extend_crc(crc, own.end..checked.end, scratch)
    }

    fn decode_varints(&self, handle: &Handle, marks: &[Mark], scratch: &mut Vec<u8>) -> Result<()> {
        let (dtype, mut decoded) = (self.entry.dtype, Vec::new());
        let first = marks.partition_point(|mark| mark.element <= self.elements.start).saturating_sub(1);
        let spans = marks.iter().zip(marks.iter().skip(1)).skip(first);
        for (from, to) in spans.take_while(|(from, _)| from.element < self.elements.end) {
            let packed = handle.read_with(from.offset..to.offset, scratch)?;
            let len = ((to.element - from.element) * dtype.size()) as usize;
            let mut window = self.window(from.element..to.element);
            let decode = |out: &mut [u8]| {
                values::decode_varints(dtype, packed, out).map(|()| normalize(dtype, false, out))
            };
            if let Some(out) = window.contiguous().filter(|out| out.len() == len) {
                decode(out)?;
            } else {
                decoded.resize(len, 0);
                decode(&mut decoded)?;
                window.scatter(&decoded, from.element);
            }
        }
        Ok(())
    }

    fn decode_message(&self, message: &[u8], padded: bool) -> Result<()> {
        let (dtype, size) = (self.entry.dtype, self.entry.dtype.size());
        let mut decoded = values::decode_numbers(dtype, message)?;
        normalize(dtype, false, &mut decoded);
        let (found, expected) = (decoded.len() as u64 / size, self.part.elements);
        ensure!(padded || found == expected, DataLoss, "expected {expected} values, found {found}");
        self.window(0..found).scatter(&decoded, 0);

        let missing = found.max(self.elements.start)..self.elements.end;
        let last =
            decoded.rchunks(size as usize).next().map_or_else(|| vec![0; size as usize], <[u8]>::to_vec);
        let padding =
            last.repeat((CHUNK_BYTES / size).min(missing.end.saturating_sub(missing.start)) as usize);
        for chunk in chunks(missing, CHUNK_BYTES / size) {
            self.window(chunk.clone()).scatter(&padding, chunk.start);
        }
        Ok(())
    }
}

/// Turns stored elements into native ones.
#[inline]
fn normalize(dtype: DType, big_endian: bool, bytes: &mut [u8]) {
    fn swap<const N: usize>(bytes: &mut [u8]) {
        bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|component| component.reverse());
    }
    if let Some(mask) = dtype.value_mask() {
        bytes.iter_mut().for_each(|byte| *byte &= mask);
    } else if big_endian {
        match dtype.component_size() {
            2 => swap::<2>(bytes),
            4 => swap::<4>(bytes),
            8 => swap::<8>(bytes),
            _ => {}
        }
    }
}
