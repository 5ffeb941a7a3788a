"""Records with many features, in many files, and from many sources."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tensorpack_rs as tp
import wide_examples
from growth_lanes import FEATURES, infer_and_parse, labels_of, shuffle_files, shuffle_sources
from stopwatch import in_new_process, reported_time
from workloads import PEAK_MB, python

RECORDS_PER_FILE = 20
BATCHES = 300
scales = pytest.mark.parametrize("scale", [1, 10])


def small_files(folder, count):
    (folder / "small").mkdir(exist_ok=True)
    paths = [folder / f"small/{number:05}.tfrecord" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            with tp.TFRecordWriter(path, durable=False) as writer:
                writer.write_batch({"label": np.arange(RECORDS_PER_FILE) + number * RECORDS_PER_FILE})
    return list(map(str, paths))


def added_megabytes(statements, *arguments):
    """The rise of the peak in a new process, which includes the mapped pages of the files."""
    imports = "import glob, sys, tensorpack_rs as tp; from tensorpack_rs import Loader, Mix, TFRecords"
    return int(python(f"{imports}; before = {PEAK_MB}; {statements}; print({PEAK_MB} - before)", *arguments))


@pytest.mark.benchmark(timer=reported_time)
@scales
def test_features(measure, folder, scale):
    path, width, count = folder / f"wide-{scale}", 200 * scale, 5000
    wide_examples.write(path, count, width, tf.train.Example)

    def run():
        return in_new_process(infer_and_parse, path)

    def check(labels):
        assert np.array_equal(labels, np.arange(count))

    facts = measure("infer and parse 2,000 features", f"size {scale}", run, check, rounds=5)
    facts["added MB"] = added_megabytes("all(Loader(TFRecords(sys.argv[1], 'infer'), 256))", path)


@pytest.mark.parametrize(("lane", "pattern"), [("value/0001", "value/{:04}"), ("ours", "{:04}/value")])
def test_names(measure, folder, lane, pattern):
    columns = {pattern.format(number): np.arange(2000) + number for number in range(2000)}
    with tp.TFRecordWriter(folder / "named", durable=False) as writer:
        writer.write_batch(columns)
    records = tp.TFRecords(folder / "named", dict.fromkeys(columns, FEATURES["label"]))

    def check(batches):
        assert all(np.array_equal(labels_of(batches, name), column) for name, column in columns.items())

    measure("2,000 features named 0001/value", lane, lambda: list(tp.Loader(records, 256)), check)


@pytest.mark.benchmark(timer=reported_time)
@scales
@pytest.mark.parametrize("what", ["50,000 files", "5,000 sources"])
def test_open_and_shuffle(measure, folder, what, scale):
    count = (5000 if "files" in what else 500) * scale
    paths = small_files(folder, count)

    def run():
        return in_new_process(shuffle_files if "files" in what else shuffle_sources, paths)

    def check(labels):
        assert np.array_equal(np.sort(labels), np.arange(count * RECORDS_PER_FILE))

    facts = measure(f"open and shuffle {what}", f"size {scale}", run, check, rounds=3)
    opening = "TFRecords(paths)" if "files" in what else "Mix(list(map(TFRecords, paths)), [1] * len(paths))"
    listing = f"paths = sorted(glob.glob(sys.argv[1]))[:{count}]"
    epoch = f"sum(map(len, Loader({opening}, 256, shuffle=True)))"
    facts["added MB"] = added_megabytes(f"{listing}; {epoch}", folder / "small/*")


def measure_batches(measure, work, lane, records, shuffle):
    """Times batches of 32 from a running loader, after one whole epoch.

    It has no threads, because waking one takes about as long as such a batch, and varies more.
    """
    loader = tp.Loader(records, 32, shuffle=shuffle, prefetch=0)
    epoch = labels_of(loader)
    assert len(np.unique(epoch)) == len(records)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def check(labels):
        assert len(labels) > 31 * BATCHES and np.isin(labels, epoch).all()

    measure(work, lane, lambda: labels_of(itertools.islice(batches, BATCHES)), check, rounds=41)


@pytest.mark.parametrize(("lane", "count"), [("500 files", 500), ("ours", 50_000)])
@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_batches_of_many_files(measure, folder, order, lane, count):
    records = tp.TFRecords(small_files(folder, count), FEATURES)
    measure_batches(
        measure, f"{BATCHES} batches of 50,000 files, {order}", lane, records, order == "shuffled"
    )


@pytest.mark.parametrize(("lane", "count"), [("50 sources", 50), ("ours", 5000)])
def test_batches_of_many_sources(measure, folder, lane, count):
    """Both lanes have the same 5,000 files."""
    groups = np.array_split(small_files(folder, 5000), count)
    mix = tp.Mix([tp.TFRecords(group.tolist(), FEATURES) for group in groups], [1] * count)
    measure_batches(measure, f"{BATCHES} batches of 5,000 sources", lane, mix, shuffle=True)
