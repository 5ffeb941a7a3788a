//! Finds every problem of a catalog, without holding its tensors in memory.

use std::path::Path;

use super::copy::verify_pieces;
use super::strings;
use crate::catalog::{Catalog, Encoding, Entry, Piece};
use crate::codec::values;
use crate::runtime::interrupt;
use crate::tensor::{DType, Storage};
use crate::{Context, Error, Kind, Result};

pub struct Problem {
    /// The tensor that it makes unreadable, if it is about one.
    pub tensor: Option<String>,
    pub error: Error,
}

/// `path` names the checkpoint in errors that belong to none of its files.
pub fn check(catalog: &Catalog, path: &Path) -> Result<Vec<Problem>> {
    let mut problems: Vec<_> =
        catalog.gaps.iter().map(|gap| Problem { tensor: None, error: gap.clone() }).collect();
    // All cores settle the sound checksums. The loop below then repeats only those that failed.
    let pieces =
        catalog.known().iter().flat_map(|entry| entry.pieces.iter().map(move |piece| (entry, piece)));
    verify_pieces(
        &pieces.filter_map(|(entry, piece)| Some((entry, piece.stored(entry).ok()?))).collect::<Vec<_>>(),
    )?;

    for entry in catalog.known() {
        interrupt::check()?;
        let whole = entry.problem.as_deref().cloned().map_or_else(|| entry.require_cover(), Err);
        let pieces = entry.pieces.iter().map(|piece| check_piece(entry, piece));
        for verdict in std::iter::once(whole.in_tensor(&entry.name).in_file(path)).chain(pieces) {
            match verdict {
                // A value that is beyond us is no damage.
                Ok(()) => {}
                Err(error) if error.kind == Kind::Unimplemented => {}
                Err(error) if !error.is_about_content() => return Err(error),
                Err(error) => problems.push(Problem { tensor: Some(entry.name.clone()), error }),
            }
        }
    }
    // Elements that are no tensor of the catalog still have checksums.
    if problems.is_empty() {
        for (name, element) in &catalog.elements {
            let verdict = element.verify().at(|| format!("element {name:?}")).in_file(path);
            problems.extend(verdict.err().map(|error| Problem { tensor: None, error }));
        }
    }
    problems.dedup_by(|a, b| a.error.to_string() == b.error.to_string());
    Ok(problems)
}

fn check_piece(entry: &Entry, piece: &Piece) -> Result<()> {
    let (stored, elements, dtype) = (piece.stored(entry)?, piece.region.elements(), entry.dtype);
    let inspect = || {
        if let Encoding::BundleVariants { masked_crc } = stored.encoding {
            return strings::verify_variants(stored, elements, masked_crc);
        }
        if dtype.storage() == Storage::Opaque {
            return stored.source.require(&stored.range);
        }
        stored.require_room(dtype, elements)?;
        stored.verify()?;
        match stored.encoding {
            _ if dtype == DType::STRING => strings::split(stored, elements, true).map(drop),
            Encoding::Message { padded } => {
                let found = values::decode_numbers(dtype, &stored.bytes(false)?)?.len() as u64 / dtype.size();
                ensure!(padded || found == elements, DataLoss, "expected {elements} values, found {found}");
                Ok(())
            }
            _ => stored.marks(elements).map(drop),
        }
    };
    stored.blame(&entry.name, inspect())
}
