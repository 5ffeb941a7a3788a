//! The system calls that need `unsafe` or differ between platforms.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::Mmap;

pub fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is read-only, and our writers replace a file by renaming, never in place.
    // No library can stop another program from rewriting or truncating a mapped file; the docs
    // state that condition, and `mmap=False` is there for files that cannot meet it.
    unsafe { Mmap::map(file) }
}

#[cfg(unix)]
pub fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(unix)]
pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
pub fn read_at(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_read(file, out, offset)?;
        out.split_off_mut(..count).filter(|_| count > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
        offset += count as u64;
    }
    Ok(())
}

#[cfg(windows)]
pub fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        bytes.split_off(..count).filter(|_| count > 0).ok_or(io::ErrorKind::WriteZero)?;
        offset += count as u64;
    }
    Ok(())
}

pub use hints::*;

/// Hints, which change speed and never results, so their failures are ignored.
#[cfg(target_os = "linux")]
mod hints {
    use std::fs::File;
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    /// Allocates blocks in one go, which spares each write that work. The file's size stays.
    pub fn preallocate(file: &File, range: Range<u64>) {
        let (start, len) = (range.start as i64, (range.end - range.start) as i64);
        // SAFETY: the descriptor is open while `file` is borrowed, and no memory is passed.
        unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, start, len) };
    }

    /// Sends written bytes on their way to the disk, so that the final sync has less to wait for.
    pub fn start_writeback(file: &File, range: Range<u64>) {
        let (start, len) = (range.start as i64, (range.end - range.start) as i64);
        // SAFETY: the descriptor is open while `file` is borrowed, and no memory is passed.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
mod hints {
    pub fn preallocate(_: &std::fs::File, _: std::ops::Range<u64>) {}
    pub fn start_writeback(_: &std::fs::File, _: std::ops::Range<u64>) {}
}
