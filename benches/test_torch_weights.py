"""Filling a torch module of 500 MB from a file in the page cache, with our checksums on."""

import zlib

import pytest
import torch_weights_lanes as lanes

import tensorpack_rs as tp
from stopwatch import in_new_process, reported_time
from workloads import scaled_gpt2

pytestmark = pytest.mark.benchmark(timer=reported_time)


@pytest.fixture(scope="module")
def saved(folder):
    """The shape and the checksum of each tensor."""
    tensors = scaled_gpt2()
    for name in ("model", "model.safetensors"):
        tp.save(folder / name, tensors)
    shapes = {name: array.shape for name, array in tensors.items()}
    checksums = {name: zlib.crc32(array) for name, array in tensors.items()}
    return shapes, checksums


@pytest.mark.parametrize("lane", lanes.LANES)
def test_fill_a_module(measure, folder, saved, lane):
    shapes, checksums = saved

    def check(found):
        assert found == checksums

    notes = measure(
        "fill a torch module", lane, lambda: in_new_process(lanes.fill, lane, folder, shapes), check, rounds=5
    )
    notes["anonymous MB"] = round(in_new_process(lanes.added_memory, lane, folder, shapes), 1)
