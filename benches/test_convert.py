"""The commands on a checkpoint of 5 GB, with one tensor of 2 GB. Each runs as a new process."""

import subprocess

import numpy as np
import pytest

import tensorpack_rs as tp
from workloads import PEAK_MB, empty, python

WORK = "5 GB checkpoint"


@pytest.fixture(scope="module")
def source(folder):
    values = np.random.default_rng(0).random(500_000_000, np.float32)
    with tp.Writer(folder / "source/model") as writer:
        writer.add("embedding", values.reshape(-1, 1000))
        for number in range(30):
            writer.add(f"layer{number}", values[number:][:25_000_000].reshape(5000, 5000))
    return folder / "source/model"


def command(*arguments):
    """Gives its peak resident memory in MB, and fails unless it succeeds."""
    code = (
        f"import sys; from tensorpack_rs._cli import main; assert main(sys.argv[1:]) == 0; print({PEAK_MB})"
    )
    return int(python(code, *arguments).split()[-1])


def test_copy(measure, source, folder):
    def copy():
        subprocess.run(["cp", *source.parent.iterdir(), folder / "out"], check=True)
        subprocess.run(["sync"], check=True)

    measure(
        WORK,
        "cp and sync",
        copy,
        lambda _: command("verify", folder / "out"),
        lambda: empty(folder / "out"),
        3,
    )


def test_convert(measure, source, folder):
    target, peaks = folder / "out/model.safetensors", []

    def check(peak):
        peaks.append(peak)
        command("diff", source, target)

    facts = measure(
        WORK,
        "ours convert",
        lambda: command("convert", source, target),
        check,
        lambda: empty(target.parent),
        3,
    )
    facts["peak MB"] = max(peaks)


@pytest.mark.parametrize("name", ["diff", "verify"])
def test_reading_commands(measure, source, name):
    paths, peaks = [source] * (2 if name == "diff" else 1), []
    facts = measure(WORK, f"ours {name}", lambda: command(name, *paths), peaks.append, rounds=3)
    facts["peak MB"] = max(peaks)
