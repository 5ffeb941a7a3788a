"""Ports to transformers, and the way back to TensorFlow's objects."""

import re

import keras
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch
import transformers

import tensorpack_rs as tp
from support import ROOT, assert_same
from tensorpack_rs._cli import main

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
Classifier = transformers.AutoModelForSequenceClassification


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([[101, 2023, 2003, 2204, 102]])).logits


def tf1_name(name, tensor):
    scope, _, last = re.sub(r"layer\.(\d+)", r"layer_\1", name).replace(".", "/").rpartition("/")
    if "norm" in scope.lower():
        return f"{scope}/{'gamma' if last == 'weight' else 'beta'}"
    if scope.endswith("_embeddings"):
        return scope
    return f"{scope}/{'kernel' if tensor.ndim == 2 else 'bias'}"


def test_a_tf1_checkpoint_becomes_a_transformers_folder(tmp_path):
    model = Classifier.from_pretrained(DISTILBERT)
    tensors = {"global_step": np.int64(7), "beta1_power": np.float32(0.9), "beta2_power": np.float32(0.99)}
    for name, tensor in model.state_dict().items():
        key = tf1_name(name, tensor)
        value = tensor.numpy().T if key.endswith("kernel") else tensor.numpy()
        tensors |= dict.fromkeys([key, f"{key}/Adam", f"{key}/Adam_1"], value)
    source = str(tmp_path / "model.ckpt")
    tf.raw_ops.SaveV2(
        prefix=source,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    folder = tmp_path / "ported"
    model.config.save_pretrained(folder)

    flags = ["--drop-optimizer", "--exclude", "global_step", "--exclude", "beta?_power"]
    flags += ["--transpose", "*/kernel", "--max-shard-bytes", "100MB"]
    flags += ["--rename", "/(kernel|gamma)$", "/weight", "--rename", "/beta$", "/bias"]
    flags += ["--rename", "_embeddings$", "_embeddings/weight"]
    flags += ["--rename", r"layer_(\d+)", r"layer/\1", "--rename", "/", "."]
    assert main(["convert", source, str(folder / "model.safetensors"), *flags]) == 0
    assert len(list(folder.glob("*.safetensors"))) > 2
    ported, info = Classifier.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(ported), logits(model))


def test_sets_go_both_ways(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=3000, dim=24, hidden_dim=32, n_layers=2)
    model = Classifier.from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    with tp.open(tmp_path) as file:
        assert len(file.files) > 3 and file.metadata == {"format": "pt"} and file.check() == []
        assert_same(file, {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    tensors = tp.load(tmp_path)
    for limit in (60_000, 60_000, None, 20_000):
        tensors["classifier.bias"] += 1
        tp.save(tmp_path / "model.safetensors", tensors, max_shard_bytes=limit)
        loaded = Classifier.from_pretrained(tmp_path).state_dict()
        assert_same({name: tensor.numpy() for name, tensor in loaded.items()}, tensors)


def test_microscaling_dtypes_go_both_ways(tmp_path):
    content = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    tensors = {
        name: content.clone().view(getattr(torch, name)) for name in ("float4_e2m1fn_x2", "float8_e8m0fnu")
    }
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    tp.save(tmp_path / "ours.safetensors", tp.load(tmp_path / "theirs.safetensors"))
    for name, tensor in safetensors.torch.load_file(tmp_path / "ours.safetensors").items():
        assert tensor.dtype == tensors[name].dtype and torch.equal(tensor.view(torch.uint8), content)


def objects(paths):
    """A checkpoint with a variable of zero at each path, and those variables."""
    root = tf.train.Checkpoint()
    variables = {}
    for path in paths:
        *parents, last = path.split("/")
        holder = root
        for name in parents:
            if not hasattr(holder, name):
                setattr(holder, name, tf.Module())
            holder = getattr(holder, name)
        variables[path] = tf.Variable(0.0)
        setattr(holder, last, variables[path])
    return root, variables


def assert_restores(path, expected):
    root, variables = objects(expected)
    root.read(str(path)).assert_consumed()
    assert {name: variable.numpy() for name, variable in variables.items()} == expected


def test_tensorflow_restores_our_object_graph():
    model = tf.Module()
    model.blocks = [tf.Variable([0.0, 0.0])]
    setattr(model, "a.b", tf.Variable(0.0))
    root = tf.train.Checkpoint(model=model)
    root.restore(str(ROOT / "tests/stored/2/object-graph")).assert_consumed()
    assert (model.blocks[0].numpy().tolist(), getattr(model, "a.b").numpy()) == ([1, 2], 3)


@pytest.mark.parametrize("writer", ["TensorFlow", "ours"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"a/x": 1, "a/y": 2, "b/x": 3}),
        ({"rename": {"^a": "c"}}, {"c/x": 1, "c/y": 2, "b/x": 3}),
        ({"rename": {"^": "net/"}}, {"net/a/x": 1, "net/a/y": 2, "net/b/x": 3}),
        ({"rename": {"^a/": ""}}, {"x": 1, "y": 2, "b/x": 3}),
        ({"rename": {"^a/": "a/inner/"}}, {"a/inner/x": 1, "a/inner/y": 2, "b/x": 3}),
        ({"rename": {"^a/y": "b/z"}}, {"a/x": 1, "b/z": 2, "b/x": 3}),
        ({"rename": {"^a/": "t/", "^b/": "a/", "^t/": "b/"}}, {"b/x": 1, "b/y": 2, "a/x": 3}),
        ({"rename": {"^a/": "t/", "^b/x": "a/z"}}, {"t/x": 1, "t/y": 2, "a/z": 3}),
        ({"exclude": "a/y"}, {"a/x": 1, "b/x": 3}),
        ({"include": "b/*", "rename": {"^b": "a"}}, {"a/x": 3}),
    ],
)
def test_the_graph_follows_renames_and_drops(path, tmp_path, writer, options, expected):
    values = {"a/x": np.float32(1), "a/y": np.float32(2), "b/x": np.float32(3)}
    if writer == "ours":
        tp.save(path, values, object_graph=True)
    else:
        root, variables = objects(values)
        for name, variable in variables.items():
            variable.assign(values[name])
        root.write(str(path))
    tp.convert(path, tmp_path / "new", **options)
    assert_restores(tmp_path / "new", expected)


def test_a_dropped_variable_does_not_count_as_restored(path, tmp_path):
    tp.save(path, {"a": np.float32(1), "b": np.float32(2)}, object_graph=True)
    tp.convert(path, tmp_path / "new", exclude="b")
    root, _ = objects(["a", "b"])
    with pytest.raises(AssertionError):
        root.read(str(tmp_path / "new")).assert_consumed()


def keras_model():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(3, name="d"), keras.layers.Dense(1, name="e")]
    )
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return model, optimizer


def test_keras_with_its_optimizer_renamed_or_dropped(path, tmp_path):
    model, optimizer = keras_model()
    optimizer.apply([tf.ones(weight.shape) for weight in model.trainable_variables])
    tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(path))

    tp.convert(path, tmp_path / "renamed", rename={"^optimizer/": "adam/"})
    other, adam = keras_model()
    tf.train.Checkpoint(model=other, adam=adam).read(str(tmp_path / "renamed")).assert_consumed()
    for got, expected in zip(
        adam.variables + other.weights, optimizer.variables + model.weights, strict=True
    ):
        assert np.array_equal(got, expected)

    tp.convert(path, tmp_path / "dropped", drop_optimizer=True)
    other, _ = keras_model()
    tf.train.Checkpoint(model=other).read(str(tmp_path / "dropped")).assert_consumed()
    assert all(map(np.array_equal, other.weights, model.weights))

    out = tmp_path / "model.safetensors"
    tp.convert(path, out, drop_optimizer=True, variable_names=True, transpose="*/kernel")
    (kernel,) = (array for name, array in tp.load(out).items() if name.endswith("d/kernel"))
    assert np.array_equal(kernel, model.weights[0].numpy().T)


def test_slots_follow_their_variables(path, tmp_path):
    def training(name):
        weight = tf.Variable([1.0])
        optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
        optimizer.apply_gradients([(tf.constant([2.0]), weight)])
        return tf.train.Checkpoint(**{name: weight}, optimizer=optimizer), optimizer.get_slot(
            weight, "momentum"
        )

    root, slot = training("old")
    slot.assign([7.0])
    root.write(str(path))
    tp.convert(path, tmp_path / "renamed", rename={"^old": "new"})
    root, slot = training("new")
    root.read(str(tmp_path / "renamed")).assert_consumed()
    assert slot.numpy() == 7
    tp.convert(path, tmp_path / "dropped", drop_optimizer=True)
    tf.train.Checkpoint(old=tf.Variable([0.0])).read(str(tmp_path / "dropped")).assert_consumed()


def test_saved_models_of_constants(tmp_path, random):
    weights = random.random((4, 30), np.float32)
    module = tf.Module()
    module.apply = tf.function(lambda x: x @ tf.constant(weights), [tf.TensorSpec([None, 4])])
    tf.saved_model.save(module, str(tmp_path / "tf2"))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4])
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "tf1"), {"x": x}, {"y": x @ weights})
    for name in ("tf1", "tf2"):
        tp.convert(tmp_path / name, tmp_path / f"{name}.safetensors")
        (found,) = tp.load(tmp_path / f"{name}.safetensors").values()
        assert_same(found, weights)
