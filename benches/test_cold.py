"""Reading what is not in memory, with default options.

Each round of each lane is a new process, which starts with none of its files in the page cache, and
times its own work. Each class makes its data and deletes it again.
"""

import dataclasses
import gzip
import os
import shutil
import statistics

import numpy as np
import pytest

import cold_lanes
import numbered
import tensorpack_rs as tp
from cold_lanes import BATCH_SIZE, RecordFiles
from stopwatch import in_new_process, reported_time
from workloads import digests, saver, scaled, scaled_gpt2

FIXED = "fixed-length records"
TFRECORDS = "TFRecords"

FIXED_RECORD_BYTES = 3073
MEAN_TFRECORD_BYTES = 9200
LARGE_FILE_BYTES = {FIXED: scaled(4_000_000_000), TFRECORDS: scaled(1_800_000_000)}
BATCHES = {FIXED: 40, TFRECORDS: 20}
EVICTED_FILE_BYTES = scaled(400_000_000)
EVICTIONS_PER_EPOCH = 16
SHARDED_BYTES = scaled(1_500_000_000)
SHARDS = 16
TABLE_SHAPE = (scaled(500_000), 1024)
TABLE_ROWS_READ = 100
ROUNDS = 7
EPOCH_ROUNDS = 3

WAYS = {
    "fadvise and pread": cold_lanes.with_pread,
    "ours Loader": cold_lanes.with_loader,
    "ours records[indices]": cold_lanes.with_indexing,
}

pytestmark = pytest.mark.benchmark(timer=reported_time)


@pytest.fixture(scope="class", params=[FIXED, TFRECORDS])
def kind(request):
    return request.param


@pytest.fixture(scope="class")
def new_folder(folder):
    """Gives a function that makes an empty folder, in place of the one that it made before."""
    path = folder / "data"

    def new_folder():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        return path

    yield new_folder
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def measure_cold(benchmark):
    """Times `function` of `cold_lanes.py`, with all of `folder` dropped from the page cache."""

    def measure_cold(work, lane, folder, function, arguments, check, rounds=ROUNDS):
        megabytes = []

        def one_round():
            os.sync()
            cold_lanes.drop_from_memory(folder)
            bytes_read, result = in_new_process(cold_lanes.counting_reads, function, arguments)
            check(result)
            assert bytes_read > 0, f"nothing was read from a disk: is {folder} in memory?"
            megabytes.append(bytes_read / 1e6)

        benchmark.group = work
        benchmark.extra_info["lane"] = lane
        benchmark.pedantic(one_round, rounds=rounds)
        benchmark.extra_info["MB read"] = statistics.median(megabytes)

    return measure_cold


def write_records(folder, kind, total_bytes, shards=1):
    if kind == FIXED:
        sizes = np.full(total_bytes // FIXED_RECORD_BYTES, FIXED_RECORD_BYTES)
        starts = np.arange(len(sizes)) * FIXED_RECORD_BYTES
        write = numbered.write_fixed
        reader = tp.FixedLengthRecords
        options = {"record_bytes": FIXED_RECORD_BYTES}
    else:
        sizes = numbered.sizes_around(MEAN_TFRECORD_BYTES, total_bytes)
        starts = numbered.tfrecord_offsets(sizes)[:-1] + numbered.HEADER_BYTES
        write = numbered.write_tfrecords
        reader = tp.TFRecords
        options = {"index_dir": folder / "index"}
    paths = [folder / f"shard-{shard:02}" for shard in range(shards)]
    for path, numbers in zip(paths, np.array_split(np.arange(len(sizes)), shards), strict=True):
        write(path, numbers, sizes)
    return RecordFiles(folder, paths, reader, options, sizes, starts if shards == 1 else None)


def shuffled_order(files):
    """The `Loader`'s batches of record numbers, which every lane reads. This builds any index too."""
    return list(tp.Loader(files.open(), BATCH_SIZE, shuffle=True).sampler())


def check_of(files, order):
    return numbered.in_order(np.concatenate(order), files.sizes)


class TestFirstBatches:
    @pytest.fixture(scope="class")
    @staticmethod
    def files(new_folder, kind):
        return write_records(new_folder(), kind, LARGE_FILE_BYTES[kind])

    @pytest.mark.parametrize("lane", WAYS)
    def test_batches(self, measure_cold, kind, files, lane):
        order = shuffled_order(files)[: BATCHES[kind]]
        work = f"{BATCHES[kind]} shuffled batches of {kind}"
        arguments = (WAYS[lane], files, order)
        measure_cold(work, lane, files.folder, cold_lanes.read_batches, arguments, check_of(files, order))


class TestEviction:
    @pytest.fixture(scope="class")
    @staticmethod
    def files(new_folder, kind):
        return write_records(new_folder(), kind, EVICTED_FILE_BYTES)

    @pytest.mark.parametrize("lane", WAYS)
    def test_epoch(self, measure_cold, kind, files, lane):
        order = shuffled_order(files)
        interval = max(1, len(order) // EVICTIONS_PER_EPOCH)
        work = f"epoch of {kind} under eviction"
        arguments = (WAYS[lane], files, order, interval)
        check = check_of(files, order)
        measure_cold(work, lane, files.folder, cold_lanes.read_batches, arguments, check, EPOCH_ROUNDS)


def gzip_copy(files):
    """The same records in gzip files, with a `cache_dir` that is filled."""
    paths = [path.with_suffix(".gz") for path in files.paths]
    for plain, compressed in zip(files.paths, paths, strict=True):
        # Noise does not shrink, and no inflating is timed. So the fastest level will do.
        with open(plain, "rb") as source, gzip.open(compressed, "wb", compresslevel=0) as target:
            shutil.copyfileobj(source, target, 2**20)
    options = files.options | {"cache_dir": files.folder / "cache"}
    copy = dataclasses.replace(files, paths=paths, options=options)
    # Reading from every shard fills the cache, however late a reader makes its copies.
    copy.open()[:: len(files.sizes) // (2 * len(paths))]
    return copy


class TestCacheDir:
    @pytest.fixture(scope="class")
    @staticmethod
    def plain(new_folder, kind):
        return write_records(new_folder(), kind, SHARDED_BYTES, SHARDS)

    @pytest.mark.parametrize("lane", ["plain files", "ours cache_dir"])
    def test_epoch(self, measure_cold, kind, plain, lane):
        files = plain if lane == "plain files" else gzip_copy(plain)
        order = shuffled_order(files)
        work = f"epoch of {kind} in gzip shards"
        arguments = (cold_lanes.with_loader, files, order)
        check = check_of(files, order)
        measure_cold(work, lane, files.folder, cold_lanes.read_batches, arguments, check, EPOCH_ROUNDS)


class TestTable:
    @pytest.fixture(scope="class")
    @staticmethod
    def path(new_folder):
        """A checkpoint of one table, in which each element is its own position."""
        path = new_folder() / "model"
        table = np.arange(np.prod(TABLE_SHAPE), dtype=np.int32).reshape(TABLE_SHAPE)
        tp.save(path, {"table": table})
        return path

    @pytest.mark.parametrize("lane", ["one pass", "ours"])
    def test_rows(self, measure_cold, path, lane):
        height, width = TABLE_SHAPE
        rows = np.random.default_rng(0).choice(height, TABLE_ROWS_READ, replace=False)
        if lane == "ours":
            function = cold_lanes.read_rows
            arguments = (path, rows)
        else:
            function = cold_lanes.read_rows_in_one_pass
            arguments = (path.with_suffix(".data-00000-of-00001"), rows, width)

        def check(found):
            assert np.array_equal(found, rows[:, np.newaxis] * width + np.arange(width))

        measure_cold(f"{TABLE_ROWS_READ} random rows", lane, path.parent, function, arguments, check)


class TestLoad:
    @pytest.mark.parametrize("lane", ["safetensors", "ours"])
    def test_load(self, measure_cold, new_folder, lane):
        path = new_folder() / "model"
        tensors = scaled_gpt2()
        saver(lane, "V2", path, tensors)()
        expected = digests(tensors)

        def check(found):
            assert found == expected

        measure_cold("load GPT-2 from the disk", lane, path.parent, cold_lanes.load, (lane, path), check)
