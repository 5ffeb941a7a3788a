"""Reorders the axes of tensors, a band of rows at a time."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._common import arguments, dtypes, indexing, values
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError, brief
from .source import Source

# Each band of a larger tensor takes a pass over that tensor's bytes.
_BAND_BYTES = 128 << 20
_WITH_AXES = re.compile(r"(?s)(.*)=(-?\d+(?:, ?-?\d+)*)")


class Rule(NamedTuple):
    glob: str
    axes: tuple[int, ...] | None
    """Without any, the axes are reversed."""


def parse_rules(given: Any) -> list[Rule]:
    """From a glob, or from a list of globs, (glob, axes) pairs and texts like "*/kernel=3,2,0,1"."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        given = given.items()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    return [_parse_rule(rule) for rule in given]


def _parse_rule(rule: Any) -> Rule:
    if isinstance(rule, str):
        match = _WITH_AXES.fullmatch(rule)
        if not match:
            return Rule(arguments.name(rule), None)
        rule = (match[1], [int(axis) for axis in match[2].split(",")])
    if not isinstance(rule, list | tuple) or len(rule) != 2 or not isinstance(rule[0], str):
        raise InvalidArgumentError(f"transpose is a list of globs or (glob, axes) pairs, not {brief(rule)}")
    glob, axes = rule
    if axes is None:
        return Rule(arguments.name(glob), None)
    axes = arguments.integers("axes", axes)
    if sorted(axes) != list(range(len(axes))):
        raise InvalidArgumentError(
            f"the axes {axes} for {glob!r} must have each of 0 to {len(axes) - 1} once"
        )
    return Rule(arguments.name(glob), axes)


def axes_for(rules: list[Rule], dtype: str, shape: list[int]) -> tuple[int, ...]:
    """The order of a tensor's axes, by the rules that match it. One with axes goes before one without."""
    named = {rule.axes for rule in rules if rule.axes is not None}
    if len(named) > 1:
        raise InvalidArgumentError(f"transpose gives it several orders of axes: {sorted(named)}")
    axes = named.pop() if named else tuple(reversed(range(len(shape))))
    if len(axes) != len(shape):
        raise InvalidArgumentError(f"the axes {axes} do not fit its shape {shape}")
    if dtype == dtypes.FLOAT4_PAIR and axes[-1] != len(shape) - 1:
        raise InvalidArgumentError("its values are packed along the last axis, which cannot move")
    return axes


class Transposed:
    """A tensor of numbers with its axes reordered. It holds one band of the result's rows in memory."""

    def __init__(self, source: Source, name: str, axes: tuple[int, ...]) -> None:
        self._source = source
        self._name = name
        self._axes = axes
        dtype, self._stored_shape = source.describe(name)
        shape = [self._stored_shape[axis] for axis in axes]
        self._rows = shape[0]
        self._row_elements = math.prod(shape[1:])
        row_bytes = self._row_elements * dtypes.numpy_dtype(dtype).itemsize
        self._band_rows = _BAND_BYTES // max(row_bytes, 1)
        self._band: Array | None = None
        self._held = range(0)

    def read_run(self, start: int, stop: int) -> Array:
        """Elements `start:stop` of the result, in row-major order."""
        first_row = start // self._row_elements
        last_row = (stop - 1) // self._row_elements
        if self._band is None or first_row not in self._held or last_row not in self._held:
            # The old band goes before the new one comes.
            self._band = None
            end = max(first_row + self._band_rows, last_row + 1)
            self._held = range(first_row, min(end, self._rows))
            self._band = self._read_band(self._held)
        skipped = self._held.start * self._row_elements
        run = values.flat_run(self._band, start - skipped, stop - skipped)
        if stop == self._rows * self._row_elements:
            self._band = None
        return np.ascontiguousarray(run)

    def _read_band(self, rows: range) -> Array:
        index = (*[slice(None)] * self._axes[0], slice(rows.start, rows.stop))
        if isinstance(self._source, _native.Reader):
            selected, shape = indexing.select(index, self._stored_shape)
            band = self._source.read(self._name, selected, shape)
        else:
            band = self._source.read(self._name)[index]
        return band.transpose(self._axes)
