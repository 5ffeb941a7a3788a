"""`torch.distributed.checkpoint` with 1 GB on two ranks, beside torch's own storage."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from workloads import empty


@pytest.fixture(scope="module")
def ranks(folder):
    """Gives a function that has both ranks do something, and waits for them."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "env": environment,
    }
    script = Path(__file__).with_name("dcp_rank.py")
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), folder / "store"], **pipes) for rank in range(2)
    ]

    def order(*words):
        for process in processes:
            print(*words, sep="\t", file=process.stdin)
        assert [process.stdout.readline() for process in processes] == ["done\n"] * 2

    yield order
    for process in processes:
        process.communicate(timeout=60)


@pytest.mark.parametrize("lane", ["torch, thread_count=1", "torch, thread_count=2", "ours"])
@pytest.mark.parametrize("sync", [False, True])
def test_save(measure, ranks, folder, lane, sync):
    path = folder / "out/model"

    def check(_):
        ranks("load", lane, path, "rows")
        ranks("check", "rows")

    work = "dcp.save, synced" if sync else "dcp.save"
    measure(work, lane, lambda: ranks("save", lane, path, sync), check, lambda: empty(path.parent), 7)


@pytest.mark.parametrize("lane", ["torch, thread_count=1", "ours"])
@pytest.mark.parametrize("cut", ["rows", "columns"])
def test_load(measure, ranks, folder, lane, cut):
    path = folder / "out/model"
    empty(path.parent)
    ranks("save", lane, path, False)
    work = "dcp.load" if cut == "rows" else "dcp.load, resharded"
    measure(work, lane.split(",")[0], lambda: ranks("load", lane, path, cut), lambda _: ranks("check", cut))
