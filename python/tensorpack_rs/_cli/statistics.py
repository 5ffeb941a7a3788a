"""Summarizes a tensor of numbers, a run at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._common import dtypes
from .._common.dtypes import Array
from .._convert.source import Source
from .._tensors.items import runs

_BINS = 8


def summarize(source: Source, name: str, elements: int, advance: Callable[[int], None]) -> dict[str, Any]:
    """The min, max, mean and histogram are of the finite values, and of magnitudes for complex ones."""

    def values() -> Iterator[Array]:
        for start, stop in runs(elements):
            run = dtypes.widened(source.read_flat(name, start, stop))
            yield abs(run.astype(np.complex128)) if run.dtype.kind == "c" else run

    low = high = None
    nan = count = 0
    mean = 0.0
    histogram = np.zeros(_BINS, np.int64)
    with np.errstate(all="ignore"):
        for run in values():
            advance(run.size)
            finite = _finite(run)
            nan += int(np.isnan(run).sum()) if finite.size < run.size else 0
            if finite.size:
                low = min(finite.min().item(), math.inf if low is None else low)
                high = max(finite.max().item(), -math.inf if high is None else high)
                # Dividing first keeps the sum of huge values finite.
                own = float(np.divide(finite, finite.size, dtype=np.float64).sum())
                count += finite.size
                mean = mean * (1 - finite.size / count) + own * (finite.size / count)
        if low is not None and high is not None:
            # Halves, because the span itself may overflow.
            span = (high / 2 - low / 2) or 1.0
            for run in values():
                places = (np.divide(_finite(run), 2, dtype=np.float64) - low / 2) / span * _BINS
                histogram += np.bincount(places.astype(np.intp).clip(0, _BINS - 1), minlength=_BINS)
    return {
        "min": low,
        "max": high,
        "mean": mean if count else None,
        "nan": nan,
        "inf": elements - count - nan,
        "histogram": histogram.tolist(),
    }


def _finite(run: Array) -> Array:
    is_finite = np.isfinite(run)
    finite: Array = run if is_finite.all() else run[is_finite]
    return finite


def sparkline(counts: list[int], encoding: str) -> str:
    """Only an empty bin is blank."""
    bars = " ▁▂▃▄▅▆▇█" if encoding.lower().startswith("utf") else " .:-=+*#@"
    return "".join(bars[-(-count * 8 // (max(counts) or 1))] for count in counts)
