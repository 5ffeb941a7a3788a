//! The header of a NumPy `.npy` file, after which its rows are fixed-length records.
//!
//! ```text
//! "\x93NUMPY" | u8 major | u8 minor | u16 length, or u32 from version 2 on | a Python dict, as text
//! ```

use std::sync::Arc;

use super::file::{RecordFile, scan_all};
use crate::{Cause, Error, Result};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Nearly every header ends within this much, so one read finds it.
const USUAL_BYTES: u64 = 4096;

pub struct NpyHeader {
    /// Where the rows start.
    pub size: u64,
    /// The dict that states the dtype, the order and the shape.
    pub text: String,
}

pub fn npy_headers(files: &[Arc<RecordFile>]) -> Result<Vec<NpyHeader>> {
    scan_all(files, |_, file, _| read_header(file))
}

fn read_header(file: &RecordFile) -> Result<NpyHeader> {
    let mut head = file.head(USUAL_BYTES)?;
    let Some(rest) = head.strip_prefix(MAGIC) else {
        if MAGIC.starts_with(&head) {
            return Err(cut_short().noting("if it is no .npy file, give record_bytes or dtype"));
        }
        return Err(err!(InvalidArgument, "this is no .npy file, so give record_bytes or dtype"));
    };
    let (major, start, len) = match *rest {
        [1, _, a, b, ..] => (1, 10, usize::from(u16::from_le_bytes([a, b]))),
        [major @ (2 | 3), _, a, b, c, d, ..] => (major, 12, u32::from_le_bytes([a, b, c, d]) as usize),
        [] | [1..=3, ..] => return Err(cut_short()),
        [major, ..] => return Err(err!(Unimplemented, "version {major} of the .npy format is unknown")),
    };
    ensure!(
        len <= MAX_TEXT_BYTES,
        Unimplemented,
        "a header of {len} bytes is over the limit of {MAX_TEXT_BYTES}"
    );
    let end = start + len;
    if end > head.len() {
        head = file.head(end as u64)?;
    }
    let bytes = head.get(start..end).ok_or_else(cut_short)?;
    let text = if major == 3 {
        String::from_utf8(bytes.to_vec()).map_err(|_| err!(DataLoss, "its header is not UTF-8"))?
    } else {
        // Latin-1.
        bytes.iter().map(|&byte| char::from(byte)).collect()
    };
    Ok(NpyHeader { size: end as u64, text })
}

fn cut_short() -> Error {
    err!(DataLoss, "cut short in its header").because(Cause::CutShort)
}
