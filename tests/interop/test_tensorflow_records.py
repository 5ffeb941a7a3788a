import pytest
import tensorflow as tf

import tensorpack_rs as tp
from support import assert_same, write_records

DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
FEATURES = {
    "label": tp.Feature("int64", ()),
    "box": tp.Feature("float32", (2, 2)),
    "ids": tp.Feature("int64"),
    "words": tp.Feature("bytes"),
    "weight": tp.Feature("float32", (), default=1.5),
}


def rows(random):
    for _ in range(500):
        count = random.integers(40)
        yield {
            "label": [int(random.integers(-9, 9))],
            "box": random.normal(size=4).tolist(),
            "ids": (random.integers(-(2**63), 2**63, count) >> random.integers(64, size=count)).tolist(),
            "words": [random.bytes(random.integers(9)) for _ in range(random.integers(3))],
            **({"weight": [random.random()]} if random.random() < 0.5 else {}),
        }


def their_spec(feature):
    dtype = DTYPES[feature.dtype]
    if feature.shape is None:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(feature.shape, dtype, feature.default)


def assert_parsed_alike(paths, features):
    """Also for Examples, which are SequenceExamples without lists."""
    specs = [
        {name: their_spec(feature) for name, feature in features.items() if feature.sequence == sequence}
        for sequence in (False, True)
    ]
    context, lists, _ = tf.io.parse_sequence_example(tp.TFRecords(paths)[:], *specs)
    theirs = context | lists if lists else tf.io.parse_example(tp.TFRecords(paths)[:], specs[0])
    for name, ours in tp.TFRecords(paths, features)[:].items():
        expected = theirs[name]
        while isinstance(ours, tp.Ragged):
            assert_same(ours.offsets, expected.row_splits.numpy())
            ours, expected = ours.values, expected.values
        assert_same(ours, expected.numpy())


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_what_we_write(compression, path, random):
    written = list(rows(random))
    write_records(path, written, compression=compression)
    records = list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())
    assert records == list(tp.TFRecords(path))
    for record, row in zip(records, written, strict=True):
        assert tf.train.Example.FromString(record).features.feature["ids"].int64_list.value == row["ids"]
    assert_parsed_alike(path, FEATURES)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_we_read_what_tensorflow_writes(compression, path, random):
    lists = {"int64": "int64_list", "float32": "float_list", "bytes": "bytes_list"}
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows(random):
            context = {name: {lists[FEATURES[name].dtype]: {"value": values}} for name, values in row.items()}
            steps = {"steps": {"feature": [context["ids"]] * len(row["words"])}}
            example = tf.train.SequenceExample(
                context={"feature": context}, feature_lists={"feature_list": steps}
            )
            writer.write(example.SerializeToString())
    assert_parsed_alike(path, FEATURES)
    assert_parsed_alike(path, FEATURES | {"steps": tp.Feature("int64", sequence=True)})


def test_fixed_length_records(path, random):
    path.write_bytes(random.bytes(7 + 50 * 13 + 3))
    theirs = tf.data.FixedLengthRecordDataset(str(path), 13, 7, 3).as_numpy_iterator()
    assert list(map(bytes, tp.FixedLengthRecords(path, 13, header_bytes=7, footer_bytes=3))) == list(theirs)
