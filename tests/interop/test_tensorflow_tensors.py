"""Both directions against a live TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import tensorpack_rs as tp
from support import GOLDEN, HELD, TENSOR_CASES, V1, V2, assert_same, random_array
from tensorpack_rs import compat

# TensorFlow's save ops have no kernel for the others.
SAVED = {
    V1: HELD[V1] - {"uint32", "uint64"},
    V2: HELD[V2],
}


def constant(array, dtype):
    return tf.constant(array, tf.as_dtype(dtype))


def tf_save(prefix, format, names, specs, tensors):
    if format == V1:
        tf.raw_ops.SaveSlices(filename=str(prefix), tensor_names=names, shapes_and_slices=specs, data=tensors)
    else:
        tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=tensors)


def tf_restore(prefix, name, dtype, spec=""):
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
    )
    return np.array(tensor.numpy(), object if dtype == "string" else None)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def sample(random, dtypes):
    shapes = [(), (0, 3), (5, 3), (300, 301)]
    return {
        f"{dtype}/{len(shape)}/{sum(shape)}": random_array(random, dtype, shape)
        for dtype in sorted(dtypes)
        for shape in shapes
    }


@pytest.mark.parametrize("format", [V1, V2])
def test_same_bytes_and_same_values(format, tmp_path, random):
    tensors = sample(random, SAVED[format]) | {f"float32/many/{n}": np.float32([n] * 30) for n in range(5000)}
    names = sorted(tensors)
    (tmp_path / "theirs").mkdir()
    values = [constant(tensors[name], name.split("/")[0]) for name in names]
    tf_save(tmp_path / "theirs/model", format, names, [""] * len(names), values)
    assert_same(tp.load(tmp_path / "theirs/model"), tensors)
    with tp.Writer(tmp_path / "ours/model", format=format, tf_exact=True) as writer:
        for name in names:
            writer.add(name, tensors[name], name.split("/")[0])
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


@pytest.mark.parametrize("format", [V1, V2])
def test_same_bytes_for_slices(format, tmp_path, random):
    whole = random_array(random, "int64", (200, 70))
    parts = {
        "130,70:-": np.s_[130:200, 0:70],
        "0,130:0,3": np.s_[0:130, 0:3],
        "0,130:3,67": np.s_[0:130, 3:70],
    }
    (tmp_path / "theirs").mkdir()
    specs, blocks = [f"200 70 {spec}" for spec in parts], [whole[box] for box in parts.values()]
    tf_save(tmp_path / "theirs/model", format, ["w"] * 3, specs, blocks)
    with tp.Writer(tmp_path / "ours/model", format=format, tf_exact=True) as writer:
        for box in parts.values():
            writer.add_slice("w", whole[box], [side.start for side in box], whole.shape)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


@pytest.mark.parametrize("format", [V1, V2])
def test_tensorflow_restores_our_defaults(format, path, random):
    tensors = sample(random, HELD[format])
    for _ in range(2):
        with tp.Writer(path, format=format) as writer:
            for name, array in tensors.items():
                writer.add(name, array, name.split("/")[0])
    for name, array in tensors.items():
        # TensorFlow cannot restore an empty tensor from V1, even one of its own.
        if array.size or format == V2:
            assert_same(tf_restore(path, name, name.split("/")[0]), array)


@pytest.mark.parametrize("format", [V1, V2])
def test_tensorflow_restores_our_shards(format, path, random):
    whole = random_array(random, "float32", (9, 4))
    for shard in range(3):
        with tp.Writer(path, format=format, shard=(shard, 3)) as writer:
            writer.add_slice("w", whole[3 * shard :][:3], (3 * shard, 0), whole.shape)
    tp.merge_shards(path)
    pattern = path if format == V2 else f"{path}-*"
    assert_same(tf_restore(pattern, "w", "float32"), whole)
    assert_same(tf_restore(pattern, "w", "float32", "9 4 2,5:1,2"), whole[2:7, 1:3])


def test_tensorflow_restores_a_v1_tensor_that_was_cut(path):
    # At ten bytes an element, TensorFlow's estimate puts this over the bound.
    large = np.resize(np.arange(101, dtype=np.int8), (220_000, 1000))
    tp.save(path, {"large": large}, format=V1, durable=False)
    assert len(tp.open(path).info("large").slices) == 2
    assert np.array_equal(tf_restore(path, "large", "int8"), large)


@pytest.mark.parametrize(
    "case", [case for case in TENSOR_CASES if "2.21" in case["case"]], ids=lambda case: case["case"]
)
def test_compat_answers_as_tf_train_does(case):
    path = str(GOLDEN / case["path"]) + "/variables/variables" * ("savedmodel" in case["case"])
    ours, theirs = compat.load_checkpoint(path), tf.train.load_checkpoint(path)
    assert compat.list_variables(path) == tf.train.list_variables(path)
    assert ours.get_variable_to_dtype_map() == theirs.get_variable_to_dtype_map()
    # TensorFlow lists a partitioned V2 tensor as its slices, under binary keys that hold its name.
    own_lines, their_lines = (set(reader.debug_string().split(b"\n")) for reader in (ours, theirs))
    partitioned = {line.split(b"\0")[1] for line in their_lines - own_lines}
    assert {line.split(b" (DT_")[0] for line in own_lines - their_lines} == partitioned
    folder = str((GOLDEN / case["path"]).parent / "v2-saver")
    assert compat.latest_checkpoint(folder) == tf.train.latest_checkpoint(folder)
    if case["format"] == V2:
        for name in case["tensors"]:
            found, expected = compat.load_variable(path, name), tf.train.load_variable(path, name)
            assert type(found) is type(expected)
            assert_same(np.array(found), np.array(expected))


def test_a_keras_training_checkpoint(tmp_path):
    def build():
        model = tf.keras.Sequential(
            [tf.keras.Input((3,)), tf.keras.layers.Dense(4), tf.keras.layers.Dense(1)]
        )
        model.compile("adam", "mse")
        return model

    trained, fresh = build(), build()
    trained.fit(np.ones((4, 3)), np.ones(4), verbose=0)
    state = tf.train.Checkpoint(model=trained, batches=iter(tf.data.Dataset.range(5)))
    prefix = state.write(str(tmp_path / "trained"))
    assert tp.open(prefix).check() == []

    report = tp.convert(prefix, tmp_path / "small", drop_optimizer=True, exclude="batches/*")
    kept = [array for array in tp.load(tmp_path / "small").values() if array.dtype != object]
    assert sorted(array.tobytes() for array in kept) == sorted(
        array.tobytes() for array in trained.get_weights()
    )
    assert len(report.dropped) == len(trained.optimizer.variables)

    tp.convert(prefix, tmp_path / "copy", exclude="batches/*", shards=2)
    tf.train.Checkpoint(model=fresh).read(str(tmp_path / "copy")).expect_partial()
    assert all(map(np.array_equal, fresh.get_weights(), trained.get_weights()))


def test_tensorflow_parses_the_graph_of_our_package(path):
    frozen = GOLDEN / "tf-1.15/package-graph/frozen.pb"
    tp.pack_graph(frozen, path)
    ours, stock = (
        tf.compat.v1.GraphDef.FromString(bytes(tp.open(package).elements["."]))
        for package in (path, frozen.with_name("graph.pbmm"))
    )
    assert ours == stock
