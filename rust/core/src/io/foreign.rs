//! Names the files that people pass by mistake.

pub const HEAD_BYTES: u64 = 512;

/// Completes "the file is ...", from a file's first bytes.
pub fn identify(head: &[u8]) -> Option<&'static str> {
    const SIGNATURES: &[(usize, &[u8], &str)] = &[
        (0, b"version https://git-lfs", "a Git LFS pointer, not the data: run `git lfs pull`"),
        (0, b"\x89HDF\r\n", "an HDF5 file (Keras .h5), which h5py reads"),
        (0, b"PK\x03\x04", "a zip archive (.zip, .npz, .keras or PyTorch)"),
        (0, b"\x93NUMPY", "a NumPy .npy file"),
        (0, b"\x1f\x8b\x08", "gzip-compressed"),
        (0, b"\x28\xb5\x2f\xfd", "zstd-compressed: unpack it first"),
        (0, b"\xfd7zXZ\0", "xz-compressed: unpack it first"),
        (4, b"1AY&SY", "bzip2-compressed: unpack it first"),
        (0, b"GGUF", "a GGUF model"),
        (4, b"TFL3", "a TensorFlow Lite model"),
        (0, b"\x80\x02\x8a\x0a", "a PyTorch pickle"),
        (257, b"ustar", "a tar archive: unpack it first"),
        (0, b"node {", "a GraphDef in text form (.pbtxt); only the binary form is read"),
    ];
    if head.is_empty() {
        return Some("empty");
    }
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") {
        return Some("an HTML page, so the download probably failed");
    }
    if text.starts_with(b"<?xml") {
        return Some("an XML document, so the download probably failed");
    }
    let found =
        |(at, magic, _): &&(usize, &[u8], _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic));
    SIGNATURES.iter().find(found).map(|(_, _, kind)| *kind)
}
