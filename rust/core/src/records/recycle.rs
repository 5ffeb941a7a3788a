//! Uses the memory of finished batches again.
//!
//! The allocator hands buffers of a batch's size back to the system, and faulting them in anew takes
//! as long as filling them.

use std::sync::{Arc, Weak};

use crate::Result;
use crate::io::{sys, zeroed};
use crate::runtime::fork::ForkSafe;

const KEPT_BUFFERS: usize = 8;
const KEPT_SIZES: std::ops::Range<usize> = 16 << 10..16 << 20;

#[derive(Default)]
pub struct Recycler(Arc<Spares>);

type Spares = ForkSafe<Vec<Vec<u8>>>;

pub struct Buffer {
    pub bytes: Vec<u8>,
    home: Weak<Spares>,
}

impl Recycler {
    /// `len` bytes that may hold an earlier batch.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        if !KEPT_SIZES.contains(&len) {
            return zeroed(len).map(Buffer::from).map(|mut buffer| {
                sys::advise_huge_pages(&mut buffer.bytes);
                buffer
            });
        }
        let spare = self
            .0
            .with(|spares| spares.iter().rposition(|spare| spare.len() == len).map(|at| spares.remove(at)));
        Ok(Buffer { bytes: spare.map_or_else(|| zeroed(len), Ok)?, home: Arc::downgrade(&self.0) })
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, home: Weak::new() }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let _oldest = home.with(|spares| {
            spares.push(std::mem::take(&mut self.bytes));
            (spares.len() > KEPT_BUFFERS).then(|| spares.remove(0))
        });
    }
}
