//! Allocation that can fail.

use crate::Result;

/// Like `vec![0; len]`, but running out of memory is an error instead of the end of the process.
pub fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| err!(OutOfMemory, "cannot allocate {} bytes", len.saturating_mul(size_of::<T>())))
}
