"""Feeding a training loop, beside `tf.data` and NumPy.

Each lane hands its batches to `consume`, which keeps one number a record for the check.
"""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import tensorpack_rs as tp
import wide_examples
from tensorpack_rs._cli import main as command

AUTOTUNE = tf.data.AUTOTUNE
COUNT = 100_000
WIDE_COUNT = 60_000
WIDTH = 200
FEATURES = {
    "ids": tp.Feature("int64", (128,)),
    "floats": tp.Feature("float32", (32,)),
    "label": tp.Feature("int64", ()),
}
IMAGES = {"image": tp.Feature("bytes", ()), "label": tp.Feature("int64", ())}


def consume(batches, pick):
    """Gives the picked numbers, and the last batch whole."""
    picked = []
    for batch in batches:
        picked.append(pick(batch).copy())
    return np.concatenate(picked), batch


def tf_feature(feature, ragged):
    dtype = feature.dtype.replace("bytes", "string")
    return ragged(dtype) if feature.shape is None else tf.io.FixedLenFeature(feature.shape, dtype)


def tf_dataset(files, features, batch_size, compression="", ragged=tf.io.RaggedFeature):
    specs = {name: tf_feature(one, ragged) for name, one in features.items()}
    records = tf.data.TFRecordDataset(
        files, compression, num_parallel_reads=AUTOTUNE if len(files) > 1 else None
    )
    parsed = records.batch(batch_size).map(lambda batch: tf.io.parse_example(batch, specs), AUTOTUNE)
    return parsed.prefetch(AUTOTUNE)


def write_examples(folder, name, columns, shards=1, compression=None):
    files = [folder / f"{name}-{shard}" for shard in range(shards)]
    for file, rows in zip(files, np.array_split(columns["label"], shards), strict=True):
        if not file.exists():
            with tp.TFRecordWriter(file, compression=compression) as writer:
                for row in rows:
                    writer.write({name: column[row] for name, column in columns.items()})
    return list(map(str, files))


def measure_examples(measure, work, lane, files, features, columns, batch_size, compression=""):
    def batches():
        if lane == "ours":
            return tp.Loader(tp.TFRecords(files, features), batch_size)
        return tf_dataset(files, features, batch_size, compression).as_numpy_iterator()

    def check(result):
        labels, last = result
        assert np.array_equal(np.sort(labels), columns["label"])
        assert all(np.array_equal(last[name], column[last["label"]]) for name, column in columns.items())

    measure(work, lane, lambda: consume(batches(), lambda batch: batch["label"]), check)


def token_columns():
    random = np.random.default_rng(0)
    columns = {
        "ids": random.integers(50_000, size=(COUNT, 128)),
        "floats": random.random((COUNT, 32), np.float32),
    }
    columns["label"] = np.arange(COUNT)
    return columns


@pytest.mark.parametrize("lane", ["tf.data", "ours"])
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_examples(measure, folder, lane, compression):
    columns = token_columns()
    files = write_examples(folder, f"tokens{compression}", columns, 8 if compression else 1, compression)
    work = "Examples in 8 gzip shards" if compression else "Examples"
    measure_examples(measure, work, lane, files, FEATURES, columns, 256, compression)


def wide_file(folder):
    path = folder / "wide"
    if not path.exists():
        wide_examples.write(path, WIDE_COUNT, WIDTH, tf.train.Example)
    return str(path)


def padded(dtype):
    """A dense tensor, in which short and absent lists are filled up with zeros or empty strings."""
    return tf.io.FixedLenSequenceFeature((), dtype, allow_missing=True)


TF_LISTS = {"ragged": tf.io.RaggedFeature, "sparse": tf.io.VarLenFeature, "padded": padded}


@pytest.mark.parametrize("form", TF_LISTS)
def test_wide_examples_in_a_graph(measure, folder, form):
    """As in a compiled training loop, all the features are parsed, and only the labels reach Python."""
    path, features = wide_file(folder), wide_examples.features(WIDTH)
    dataset = tf_dataset([path], features, 256, ragged=TF_LISTS[form])

    @tf.function
    def run():
        labels = tf.TensorArray(tf.int64, size=0, dynamic_size=True, infer_shape=False)
        for batch in dataset:
            labels = labels.write(labels.size(), batch["label_0000"])
        return labels.concat()

    def check(labels):
        assert np.array_equal(labels, np.arange(WIDE_COUNT))

    measure("wide Examples", f"tf.data in a graph, {form}", run, check, rounds=5)


@pytest.mark.parametrize("lane", [*(f"tf.data, {form}" for form in TF_LISTS), "ours"])
def test_wide_examples(measure, folder, lane):
    """TensorFlow's batches stay tensors, since turning ragged ones into NumPy's would be far slower."""
    path, features = wide_file(folder), wide_examples.features(WIDTH)
    last_blobs = tp.TFRecords(path)[-(WIDE_COUNT % 256) :]
    specs = {name: tf_feature(one, tf.io.RaggedFeature) for name, one in features.items()}
    expected = tf.io.parse_example(list(last_blobs), specs)

    def batches():
        if lane == "ours":
            return tp.Loader(tp.TFRecords(path, features), 256)
        return tf_dataset([path], features, 256, ragged=TF_LISTS[lane.removeprefix("tf.data, ")])

    def check(result):
        labels, last = result
        assert np.array_equal(labels, np.arange(WIDE_COUNT))
        for name, column in expected.items():
            if features[name].shape is not None:
                assert np.array_equal(last[name], column)
            elif lane == "tf.data, padded":
                assert np.array_equal(last[name], column.to_tensor())
            else:
                assert np.array_equal(last[name].values, column.values)
                assert lane != "ours" or np.array_equal(last[name].offsets, column.row_splits)

    def run():
        return consume(batches(), lambda batch: np.asarray(batch["label_0000"]))

    measure("wide Examples", lane, run, check, rounds=9 if lane == "ours" else 5)


@pytest.mark.parametrize("lane", ["plain Loader", "ours to_arrow"])
def test_wide_examples_as_arrow(measure, folder, lane):
    path, features = wide_file(folder), wide_examples.features(WIDTH)

    def run():
        records = tp.TFRecords(path, features)
        if lane == "plain Loader":
            return consume(tp.Loader(records, 256), lambda batch: batch["label_0000"])
        batches = pa.RecordBatchReader.from_stream(records.to_arrow(nulls=True))
        return consume(batches, lambda batch: batch["label_0000"].to_numpy())

    def check(result):
        assert np.array_equal(result[0], np.arange(WIDE_COUNT))

    measure("wide Examples as Arrow with nulls", lane, run, check)


@pytest.mark.parametrize("lane", ["plain Loader", "ours", "ours --count"])
def test_records_command(measure, folder, lane, capsys):
    path = wide_file(folder)

    def parse():
        loader = tp.Loader(tp.TFRecords(path, wide_examples.features(WIDTH)), 256)
        print(f"{sum(len(batch['label_0000']) for batch in loader):,} records")

    def check(_):
        assert capsys.readouterr().out.startswith(f"{WIDE_COUNT:,} records")

    run = parse if lane == "plain Loader" else lambda: command(["records", path, *lane.split()[1:]])
    measure("records command", lane, run, check)


@pytest.mark.parametrize("lane", ["plain Loader", "ours Mix", "ours select"])
def test_mixes_and_subsets(measure, folder, lane):
    """Each lane shuffles all the records, so that they do the same work."""
    files = write_examples(folder, "halves", token_columns(), 2)
    picks = np.random.default_rng(0).permutation(COUNT)
    records = {
        "plain Loader": lambda: tp.TFRecords(files, FEATURES),
        "ours Mix": lambda: tp.Mix([tp.TFRecords(file, FEATURES) for file in files], [1, 1]),
        "ours select": lambda: tp.TFRecords(files, FEATURES).select(picks),
    }[lane]

    def run():
        return consume(tp.Loader(records(), 256, shuffle=True), lambda batch: batch["label"])

    def check(result):
        assert np.array_equal(np.sort(result[0]), np.arange(COUNT))

    measure("shuffled epoch of Examples", lane, run, check)


@pytest.mark.parametrize("lane", ["plain Loader", "ours to_arrow"])
def test_to_arrow(measure, folder, lane):
    files = write_examples(folder, "tokens", token_columns())

    def run():
        records = tp.TFRecords(files, FEATURES)
        if lane == "plain Loader":
            return consume(tp.Loader(records, 256), lambda batch: batch["label"])
        batches = pa.RecordBatchReader.from_stream(records.to_arrow())
        return consume(batches, lambda batch: batch["label"].to_numpy())

    def check(result):
        assert np.array_equal(result[0], np.arange(COUNT))

    measure("Examples as Arrow", lane, run, check)


@pytest.mark.parametrize("lane", ["TensorFlow", "ours dicts", "ours write_batch"])
def test_writing_examples(measure, folder, lane):
    """TensorFlow's writer does not sync its file, so ours does not either."""
    random = np.random.default_rng(0)
    path = folder / "written"
    columns = {
        "id": np.arange(COUNT),
        "label": random.integers(1000, size=COUNT),
        "weight": random.random(COUNT, np.float32),
        "vector": random.random((COUNT, 16), np.float32),
        "name": [b"example-%d" % number for number in range(COUNT)],
    }
    listed = [np.asarray(column).tolist() for column in columns.values()]
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*listed, strict=True)]

    def with_tensorflow():
        with tf.io.TFRecordWriter(str(path)) as writer:
            for row in rows:
                example = tf.train.Example()
                features = example.features.feature
                features["id"].int64_list.value.append(row["id"])
                features["label"].int64_list.value.append(row["label"])
                features["weight"].float_list.value.append(row["weight"])
                features["vector"].float_list.value.extend(row["vector"])
                features["name"].bytes_list.value.append(row["name"])
                writer.write(example.SerializeToString())

    def as_dicts():
        with tp.TFRecordWriter(path, durable=False) as writer:
            for row in rows:
                writer.write(row)

    def as_batch():
        with tp.TFRecordWriter(path, durable=False) as writer:
            writer.write_batch(columns)

    def check(_):
        written = tp.TFRecords(path, "infer")[:]
        assert all(written[name].tolist() == column for name, column in zip(columns, listed, strict=True))

    run = {"TensorFlow": with_tensorflow, "ours dicts": as_dicts, "ours write_batch": as_batch}[lane]
    measure("write Examples", lane, run, check, setup=lambda: path.unlink(missing_ok=True))


@pytest.mark.parametrize("lane", ["tf.data", "ours"])
def test_large_examples(measure, folder, lane):
    random = np.random.default_rng(0)
    columns = {
        "image": np.array([random.bytes(100_000) for _ in range(5000)], object),
        "label": np.arange(5000),
    }
    measure_examples(
        measure, "Examples of 100 kB", lane, write_examples(folder, "images", columns), IMAGES, columns, 32
    )


@pytest.mark.parametrize("lane", ["tf.data", "np.memmap", "ours"])
def test_shuffled_epoch(measure, folder, lane):
    path, records = (
        folder / "cifar",
        np.random.default_rng(0).integers(256, size=(COUNT, 3073), dtype=np.uint8),
    )
    records[:, :4] = np.arange(COUNT, dtype="<u4").view(np.uint8).reshape(-1, 4)
    records.tofile(path)

    def with_tensorflow():
        dataset = tf.data.FixedLengthRecordDataset(str(path), 3073).shuffle(10_000).batch(256)
        return (
            dataset.map(lambda batch: tf.io.decode_raw(batch, tf.uint8), AUTOTUNE)
            .prefetch(AUTOTUNE)
            .as_numpy_iterator()
        )

    def with_memmap():
        mapped, order = (
            np.asarray(np.memmap(path, mode="r")).reshape(-1, 3073),
            np.random.default_rng(0).permutation(COUNT),
        )
        return (mapped[order[start : start + 256]] for start in range(0, COUNT, 256))

    def check(result):
        numbers, last = result[0].view("<u4").ravel(), result[1]
        assert np.array_equal(np.sort(numbers), np.arange(COUNT)) and np.array_equal(
            last, records[numbers[-len(last) :]]
        )

    batches = {
        "tf.data": with_tensorflow,
        "np.memmap": with_memmap,
        "ours": lambda: tp.Loader(tp.FixedLengthRecords(path, 3073), 256, shuffle=True),
    }[lane]
    measure("shuffled epoch", lane, lambda: consume(batches(), lambda batch: batch[:, :4]), check, rounds=15)


@pytest.mark.parametrize("lane", ["np.stack", "sliding_window_view", "ours"])
def test_token_windows(measure, folder, lane):
    path, random = folder / "tokens", np.random.default_rng(0)
    random.integers(50_000, size=200_000_000, dtype=np.uint16).tofile(path)
    starts = list(random.integers(200_000_000 - 1024, size=(1000, 64)))
    tokens = np.memmap(path, np.uint16, "r")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 1025)
    gather = {
        "np.stack": lambda batch: np.stack([tokens[start : start + 1025] for start in batch]),
        "sliding_window_view": windows.__getitem__,
        "ours": tp.FixedLengthRecords(path, dtype=("<u2", (1025,)), hop_bytes=2).__getitem__,
    }[lane]

    def check(result):
        assert np.array_equal(result[0], tokens[np.concatenate(starts) + 1024])
        assert np.array_equal(result[1], windows[starts[-1]])

    measure(
        "token windows",
        lane,
        lambda: consume(map(gather, starts), lambda batch: batch[:, -1]),
        check,
        rounds=21,
    )


def test_first_of_a_billion(measure, folder):
    with open(folder / "sparse", "wb") as file:
        file.truncate(16 * 10**9)

    def check(batch):
        assert batch.shape == (256, 16) and not batch.any()

    def first_batch():
        return next(iter(tp.Loader(tp.FixedLengthRecords(folder / "sparse", 16), 256, shuffle=True)))

    measure("first batch of a billion records", "ours", first_batch, check)
