import huggingface_hub
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import tensorpack_rs as tp
from support import COMMON, HELD, PACKAGE, SAFETENSORS, V1, V2, assert_same, random_array
from tensorpack_rs._cli import main


def test_both_directions(path, random):
    tensors = {
        f"{dtype}{shape}": random_array(random, dtype, shape)
        for dtype in COMMON
        for shape in [(), (0,), (3, 5)]
    }
    safetensors.numpy.save_file(tensors, path)
    assert_same(tp.load(path), tensors)
    tp.save(path, tensors, format=SAFETENSORS)
    assert_same(safetensors.numpy.load_file(path), tensors)


def test_small_floats(path, random):
    tensors = {dtype: random_array(random, dtype, (7,)) for dtype in HELD[SAFETENSORS] - COMMON}
    tp.save(path, tensors, format=SAFETENSORS)
    for dtype, tensor in safetensors.torch.load_file(path).items():
        assert tensor.dtype == getattr(torch, dtype)
        assert_same(tensor.view(torch.uint8).numpy(), tensors[dtype].view(np.uint8))


def test_distilgpt2_goes_round_every_format_unchanged(tmp_path):
    original = source = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    for format in (V2, V1, PACKAGE, SAFETENSORS):
        tp.convert(source, tmp_path / format, format=format)
        source = str(tmp_path / format)
    assert main(["diff", original, source]) == 0
    assert_same(safetensors.numpy.load_file(source), safetensors.numpy.load_file(original))
