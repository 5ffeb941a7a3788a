"""A benchmark is one lane of one piece of work. `report.py` turns the lanes' medians into ratios."""

import os
import shutil

import pytest

from tensorpack_rs import _native


def pytest_configure():
    if not _native.IS_OPTIMIZED:
        raise pytest.UsageError("this is a debug build: run `make bench`")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("bench")
    yield made
    shutil.rmtree(made)


@pytest.fixture
def measure(benchmark):
    """Times `run`. Every round's result is checked, and then freed, outside the timing."""

    def measure(work, lane, run, check, setup=lambda: None, rounds=9):
        benchmark.group = work
        results = []
        benchmark.extra_info["lane"] = lane

        def prepare():
            if results:
                check(results.pop())
            setup()

        # Or the files of an earlier lane would be written back during this one.
        os.sync()
        benchmark.pedantic(
            lambda: results.append(run()), setup=prepare, rounds=rounds, warmup_rounds=2 if rounds > 5 else 1
        )
        check(results.pop())
        return benchmark.extra_info

    return measure
