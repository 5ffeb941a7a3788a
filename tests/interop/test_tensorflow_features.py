import numpy as np
import pytest
import tensorflow as tf

import tensorpack_rs as tp


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint64", "bool", "complex64", "bytes"])
def test_serialized_tensors(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    protos = [tf.io.serialize_tensor(array).numpy(), tf.make_tensor_proto(array).SerializeToString()]
    feature = tp.Feature(dtype, (2, 3), encoding="tensor")
    got = tp.parse_examples(tp.encode_examples({"x": protos}), {"x": feature})["x"]
    assert got.tolist() == [array.tolist()] * 2


def test_tensorflow_reads_our_sequence_examples_in_compressed_shards(path):
    with tp.TFRecordWriter(path, compression="gzip", max_bytes=500) as writer:
        for number in range(300):
            writer.write({"id": number}, sequences={"xy": np.eye(2) * number, "words": [["a"], []]})
    assert len(writer.files) > 1
    records = list(tf.data.TFRecordDataset(writer.files, "GZIP"))
    context, lists = tf.io.parse_single_sequence_example(
        records[-1],
        {"id": tf.io.FixedLenFeature((), tf.int64)},
        {"xy": tf.io.FixedLenSequenceFeature((2,), tf.float32), "words": tf.io.RaggedFeature(tf.string)},
    )
    assert (len(records), context["id"]) == (300, 299)
    assert lists["xy"].numpy().tolist() == [[299, 0], [0, 299]] and lists["words"].to_list() == [[b"a"], []]
