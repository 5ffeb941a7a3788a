"""What the processes of `test_cold.py` run. A lane times its own work, and returns something to check."""

import ctypes
import dataclasses
import errno
import itertools
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

import numbered
import tensorpack_rs as tp
from workloads import digests, evict

BATCH_SIZE = 256
MADV_PAGEOUT = 21


@dataclasses.dataclass
class RecordFiles:
    """A data set. `folder` holds all that a lane reads of it, with any index and cache."""

    folder: Path
    paths: list[Path]
    reader: type
    options: dict
    sizes: np.ndarray
    # Where each record's own bytes start, if there is only one file.
    starts: np.ndarray | None = None

    def open(self):
        return self.reader(self.paths, **self.options)


def bytes_read_from_disk():
    with open("/proc/self/io") as counters:
        return next(int(line.split()[1]) for line in counters if line.startswith("read_bytes:"))


def counting_reads(stopwatch, lane, arguments):
    """Gives the bytes that all the lane's threads read from the disk, and its result."""
    read_before = bytes_read_from_disk()
    result = lane(stopwatch, *arguments)
    return bytes_read_from_disk() - read_before, result


def page_out(folder):
    """Reclaims the pages of the folder's files that this process has mapped, which `evict` cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    prefix = f" {folder.resolve()}/"
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0] for line in maps if prefix in line]
    for span in spans:
        start, end = (int(address, 16) for address in span.split("-"))
        failed = libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_PAGEOUT)
        # ENOMEM says that another thread has unmapped the span since.
        if failed and ctypes.get_errno() != errno.ENOMEM:
            raise OSError(ctypes.get_errno(), "madvise(MADV_PAGEOUT) failed")


def drop_from_memory(folder):
    page_out(folder)
    evict(folder)


def evicting(batches, folder, interval, stopwatch):
    """Passes the batches on, and drops all of the folder from memory after every `interval` of them.

    The stopwatch stands still meanwhile. A lane that works ahead may fill its queue in that time,
    and it loses the pages that it had asked for and not yet used.
    """
    for count, batch in enumerate(batches, start=1):
        yield batch
        if count % interval == 0:
            with stopwatch.paused():
                drop_from_memory(folder)


def with_loader(files, order):
    return tp.Loader(files.open(), BATCH_SIZE, shuffle=True)


def with_indexing(files, order):
    records = files.open()
    for indices in order:
        yield records[indices]


def with_pread(files, order):
    """The peer, for one file. It has its offsets ready made, and verifies no checksum."""
    (path,) = files.paths
    with open(path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        for indices in order:
            starts = files.starts[indices].tolist()
            sizes = files.sizes[indices].tolist()
            spans = list(zip(starts, sizes, strict=True))
            for start, size in spans:
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
            yield [os.pread(descriptor, size, start) for start, size in spans]


def read_batches(stopwatch, way, files, order, eviction_interval=None):
    """Times the opening, and as many batches as `order` has. Closing early is not timed."""
    with stopwatch.running():
        source = iter(way(files, order))
        batches = itertools.islice(source, len(order))
        if eviction_interval is not None:
            batches = evicting(batches, files.folder, eviction_interval, stopwatch)
        return numbered.consume(batches)


def read_rows(stopwatch, path, rows):
    with stopwatch.running():
        return tp.open(path).read("table", rows)


def read_rows_in_one_pass(stopwatch, data_path, rows, columns):
    """Reads the whole file in order, through one small buffer, and verifies nothing."""
    chunk = np.empty((1024, columns), np.int32)
    found = np.empty((len(rows), columns), np.int32)
    first_row = 0
    with stopwatch.running(), open(data_path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while file.readinto(chunk):
            is_inside = (first_row <= rows) & (rows < first_row + len(chunk))
            found[is_inside] = chunk[rows[is_inside] - first_row]
            first_row += len(chunk)
    return found


def load(stopwatch, library, path):
    load_file = tp.load if library == "ours" else safetensors.numpy.load_file
    with stopwatch.running():
        tensors = load_file(path)
    return digests(tensors)
