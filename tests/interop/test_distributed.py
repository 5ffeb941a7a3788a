"""Real processes over gloo, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tensorpack_rs as tp
from support import GOLDEN, ROOT, assert_same, listing

RANKS = ROOT / "tests/interop/ranks.py"


def run(command, succeeds=True):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    with subprocess.Popen([sys.executable, *map(str, command)], **options) as process:
        try:
            printed = process.communicate(timeout=240)[0]
        finally:
            # torchrun passes this on to its ranks.
            process.send_signal(signal.SIGTERM)
    assert (process.returncode == 0) == succeeds, printed
    return printed


def torchrun(ranks, *arguments, succeeds=True):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(
        ["-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *arguments], succeeds
    )


def test_four_ranks_save_by_rows_and_three_load_by_columns(path):
    torchrun(4, RANKS, "save_by_rows", path)
    assert listing(path.parent) == [*(f"model.data-0000{rank}-of-00004" for rank in range(4)), "model.index"]
    expected = np.arange(70, dtype=np.float32).reshape(10, 7)
    with tp.open(path) as file:
        assert_same(file["w"], expected)
        assert (len(file.info("w").slices), file.check()) == (4, [])
    assert_same(tf.train.load_variable(str(path), "w"), expected)
    torchrun(3, RANKS, "load_by_columns", path)


def test_torchs_helper_finds_the_optimizers_state(path):
    torchrun(2, RANKS, "load_optimizer_without_template", path)
    nesting = json.loads(tf.train.load_variable(str(path), "_TENSORPACK_NESTING").tobytes())
    assert nesting["optimizer.param_groups.0.lr"] == ["optimizer", "param_groups", 0, "lr"]


def test_a_partitioned_v1_checkpoint_loads_into_a_dtensor():
    torchrun(2, RANKS, "load_v1", GOLDEN / "tf-0.12/v1-sharded")


def test_async_save_and_a_rank_that_dies(tmp_path):
    earlier, later = tmp_path / "earlier", tmp_path / "later"
    torchrun(2, RANKS, "save_in_the_background", earlier)
    torchrun(2, RANKS, "die_in_mid_save", later, succeeds=False)
    with pytest.raises(tp.DataLossError, match="index is missing"):
        tp.open(later)
    assert f"remove {later}.data-* and {later}.part-*" in torchrun(
        1, RANKS, "save_by_rows", later, succeeds=False
    )
    torchrun(1, RANKS, "load_by_columns", earlier)
    for leftover in (*tmp_path.glob("later.data-*"), *tmp_path.glob("later.part-*")):
        leftover.unlink()
    torchrun(1, RANKS, "save_by_rows", later)
    assert_same(tp.load(later), tp.load(earlier))


def test_an_interrupted_run_sees_each_record_once(tmp_path):
    torchrun(2, ROOT / "examples/train_ddp.py", tmp_path, "--die-at-step=35", succeeds=False)
    printed = torchrun(3, ROOT / "examples/train_ddp.py", tmp_path)
    assert "resumed at step 30 on 3 ranks" in printed and "seen once: 2400, never: 0" in printed


def test_decoding_in_workers():
    assert "200 records, 200 of them different" in run([ROOT / "examples/decode_in_workers.py"])
