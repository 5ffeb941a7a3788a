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

    const HUGE_PAGE: usize = 2 << 20;

    /// Asks for huge pages behind a buffer that is about to be filled: a 512th of the page faults.
    pub fn advise_huge_pages(buffer: &mut [u8]) {
        let skipped = buffer.as_ptr().align_offset(HUGE_PAGE);
        let Some(aligned) = buffer.get_mut(skipped..).filter(|rest| rest.len() >= HUGE_PAGE) else { return };
        let len = aligned.len() / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside `buffer`, and this advice leaves its content as it is.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }

    /// Has all the pages behind a buffer made in one call, where writing would fault on each.
    pub fn populate(buffer: &mut [u8]) {
        // SAFETY: the call takes no memory, and Linux always knows this value, a power of two.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let skipped = buffer.as_ptr().align_offset(page);
        let Some(aligned) = buffer.get_mut(skipped..).filter(|rest| rest.len() >= 8 * page) else { return };
        // SAFETY: the range lies inside `buffer`, and this advice leaves its content as it is.
        unsafe {
            libc::madvise(aligned.as_mut_ptr().cast(), aligned.len() / page * page, libc::MADV_POPULATE_WRITE)
        };
    }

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
    pub fn advise_huge_pages(_: &mut [u8]) {}
    pub fn populate(_: &mut [u8]) {}
    pub fn preallocate(_: &std::fs::File, _: std::ops::Range<u64>) {}
    pub fn start_writeback(_: &std::fs::File, _: std::ops::Range<u64>) {}
}
