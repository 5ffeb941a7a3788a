//! Works out which pieces a read needs. A plan exists only for a read whose bytes are all present,
//! so it is safe to allocate the result by it.

use std::path::Path;

use smallvec::SmallVec;

use super::copy::verify_pieces;
use crate::catalog::{Entry, Piece, Stored};
use crate::io::Bytes;
use crate::tensor::{Dims, Overlap, Region, Selection, check_shape};
use crate::{Cause, Context, Kind, Result};

pub struct Plan<'a> {
    pub entry: &'a Entry,
    /// The shape of the result.
    pub shape: Dims,
    /// Of disjoint pieces, and together the whole result.
    pub(super) parts: SmallVec<[Part<'a>; 1]>,
}

pub(super) struct Part<'a> {
    pub stored: &'a Stored,
    /// In the whole piece.
    pub elements: u64,
    pub overlap: Overlap,
}

impl<'a> Plan<'a> {
    /// Plans to read `selection`, or the whole tensor. `path` names the checkpoint in errors.
    pub fn new(entry: &'a Entry, selection: Option<&Selection>, path: &Path) -> Result<Self> {
        let shape = selection.map_or_else(|| entry.shape.clone(), Selection::shape);
        let mut plan = Self { entry, shape, parts: SmallVec::new() };
        entry.require_readable().in_tensor(&entry.name).in_file(path)?;
        match (&entry.pieces[..], selection) {
            ([piece], None) if piece.region.is_whole(&entry.shape) && entry.elements() > 0 => {
                plan.add(piece, Overlap::whole(entry.elements()))?;
            }
            _ => {
                for (piece, overlap) in overlaps(entry, selection).in_tensor(&entry.name).in_file(path)? {
                    plan.add(piece, overlap)?;
                }
            }
        }
        Ok(plan)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// Verifies the checksums of numbers now, so that later reads of parts need not.
    pub fn verify(&self) -> Result<()> {
        let pieces: Vec<_> = self.parts.iter().map(|part| (self.entry, part.stored)).collect();
        verify_pieces(&pieces)?.into_iter().collect()
    }

    fn add(&mut self, piece: &'a Piece, overlap: Overlap) -> Result<()> {
        let (stored, elements) = (piece.stored(self.entry)?, piece.region.elements());
        stored.blame(&self.entry.name, stored.require_room(self.entry.dtype, elements))?;
        self.parts.push(Part { stored, elements, overlap });
        Ok(())
    }
}

fn overlaps<'a>(entry: &'a Entry, selection: Option<&Selection>) -> Result<Vec<(&'a Piece, Overlap)>> {
    let everything = Selection::from(&Region::whole(&entry.shape));
    let selection = selection.unwrap_or(&everything);
    let (bounds, shape) = (selection.bounds(&entry.shape)?, selection.shape());
    check_shape(&shape, entry.dtype).map_err(|error| error.with_kind(Kind::InvalidArgument))?;
    let pieces = entry.pieces_meeting(&bounds)?.into_iter();
    let overlaps: Vec<_> =
        pieces.filter_map(|piece| Some((piece, Overlap::new(&piece.region, selection)?))).collect();
    let saved: u64 = overlaps.iter().map(|(_, overlap)| overlap.elements()).sum();
    let wanted: u64 = shape.iter().product();
    if saved != wanted {
        return Err(err!(DataLoss, "only {saved} of the {wanted} elements asked for in {bounds} were saved")
            .because(Cause::NotSaved));
    }
    Ok(overlaps)
}

impl Entry {
    /// The mapped bytes of the whole tensor, if they can serve as the array itself.
    pub fn view(&self, verify: bool) -> Result<Option<Bytes>> {
        let Some(stored) = self.viewable() else { return Ok(None) };
        let bytes = stored.require_room(self.dtype, self.elements()).and_then(|()| stored.bytes(verify));
        let bytes = stored.blame(&self.name, bytes)?;
        // Stray high bits in a sub-byte type have to be cleared, which takes a copy.
        let has_stray_bits = |mask: u8| bytes.iter().fold(0, |all, byte| all | byte) & !mask != 0;
        Ok((!self.dtype.value_mask().is_some_and(has_stray_bits)).then_some(bytes))
    }
}
