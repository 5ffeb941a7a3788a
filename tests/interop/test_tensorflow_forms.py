"""TensorFlow reads what we add to its files, and we read its rarer forms."""

import numpy as np
import pytest
import tensorflow as tf

import tensorpack_rs as tp
from harness import command
from support import assert_same, flip, write_records
from tensorpack_rs import compat


@pytest.fixture
def large(random):
    """Large enough to get block checksums."""
    return random.random((1200, 250), np.float32)


def test_tensorflow_reads_a_bundle_with_block_checksums(path, large):
    with tp.Writer(path) as writer:
        writer.add("whole", large)
        for start in (0, 1200):
            writer.add_slice("sliced", large, (start, 0), (2400, 250))
    reader = tf.train.load_checkpoint(str(path))
    assert_same(reader.get_tensor("whole"), large)
    assert_same(reader.get_tensor("sliced"), np.concatenate([large, large]))


def test_tensorflows_merge_keeps_block_checksums(path, large):
    parts = [str(path.with_name(name)) for name in "ab"]
    for part in parts:
        tp.save(part, {part[-1]: large})
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=str(path), delete_old_dirs=False
    )
    for data in path.parent.glob("model.data-*"):
        flip(data, 0)
    for name in "ab":
        assert_same(tp.open(path).read(name, -1), large[-1])
        with pytest.raises(tp.DataLossError, match="checksum"):
            tp.open(path).read(name, 0)


def test_tf_exact_is_tensorflows_own_bytes_for_a_large_tensor(tmp_path, large):
    tp.save(tmp_path / "ours", {"w": large}, tf_exact=True)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "theirs"), tensor_names=["w"], shape_and_slices=[""], tensors=[large]
    )
    assert (tmp_path / "ours.index").read_bytes() == (tmp_path / "theirs.index").read_bytes()


@pytest.mark.parametrize("sizes", [[0], [5] * 9, [3000] * 300, [9, 700_000, 9]])
def test_snappy_records(sizes, path, random):
    rows = [random.bytes(size // 2).ljust(size) for size in sizes]
    dataset = tf.data.Dataset.from_tensor_slices(tf.constant(rows, tf.string))
    tf.data.experimental.TFRecordWriter(str(path), "SNAPPY").write(dataset)
    for compression in ("auto", "snappy"):
        records = tp.TFRecords(path, compression=compression)
        assert list(records) == records[:] == rows
    assert command("verify", path, "--json")["records"] == len(rows)


def test_a_prefix_that_ends_in_a_slash(tmp_path):
    """These are the two steps of Keras 2's `save_weights("dir/")`."""
    prefix = f"{tmp_path}/dir/"
    tf.train.Checkpoint(w=tf.Variable(7)).write(prefix)
    tf.__internal__.train.update_checkpoint_state(
        save_dir=f"{tmp_path}/dir",
        model_checkpoint_path=prefix,
        save_relative_paths=True,
        all_model_checkpoint_paths=[prefix],
    )
    assert 'model_checkpoint_path: "."' in (tmp_path / "dir/checkpoint").read_text()
    for given in (prefix, tmp_path / "dir"):
        assert tp.load(given)["w/.ATTRIBUTES/VARIABLE_VALUE"] == 7
        command("verify", given)


def test_a_folder_with_a_saved_model_and_a_later_checkpoint(tmp_path):
    model = tf.train.Checkpoint(w=tf.Variable(1))
    tf.saved_model.save(model, str(tmp_path))
    model.w.assign(2)
    model.save(str(tmp_path / "ckpt"))
    name = "w/.ATTRIBUTES/VARIABLE_VALUE"
    assert compat.load_variable(tmp_path, name) == tf.train.load_variable(str(tmp_path), name) == 2
    assert len(command("verify", tmp_path, "--json")["checked"]) == 2


@pytest.mark.parametrize("pattern", ["part-[^0]", "part-[^1-2]", "part-[0^]", "p*-?", "part-[!0]"])
def test_globs_match_what_tensorflows_do(pattern, tmp_path):
    for number in range(4):
        file = tmp_path / f"part-{number}"
        write_records(file, [bytes(file)])
    theirs = sorted(tf.io.gfile.glob(str(tmp_path / pattern)))
    assert [record.decode() for record in tp.TFRecords(tmp_path / pattern)] == theirs
