"""Prepares a tensor, or a slice of one, for the native writer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._common import arguments, dtypes, values
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError

# A larger array that is strided or big-endian is put in order a run at a time, as it is written.
_COPIED_AT_ONCE = 1 << 16
_RUN_ELEMENTS = 1 << 18


class Item(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bounds: list[tuple[int, int]] | None
    """Where a slice lies in `shape`."""
    data: "Array | list[bytes] | Callable[[int, int], Array]"
    """The elements in row-major order, or a function that gives those from a start to a stop."""


def prepare(
    path: str, name: Any, value: Any, dtype: Any = None, place: tuple[Any, Any] | None = None
) -> Item:
    """`place` is a slice's start and the whole tensor's shape."""
    try:
        name, array = arguments.name(name), values.as_array(value)
        dtype = dtypes.name_of(array.dtype) if dtype is None else dtypes.resolve(dtype)
        data = values.strings(array) if dtype == "string" else _ordered(values.numbers(array, dtype))
        if place is None:
            return Item(name, dtype, array.shape, None, data)
        start, shape = arguments.integers("start", place[0]), arguments.integers("shape", place[1])
        if not array.ndim == len(start) == len(shape):
            raise InvalidArgumentError(f"a block of {array.shape} at {start} in {shape}: the ranks differ")
        return Item(
            name, dtype, shape, [(at, at + size) for at, size in zip(start, array.shape, strict=True)], data
        )
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: tensor {name!r}: {error}") from None


def _ordered(array: Array) -> "Array | Callable[[int, int], Array]":
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.nbytes <= _COPIED_AT_ONCE:
        return np.ascontiguousarray(array, native)
    return lambda start, stop: np.ascontiguousarray(values.flat_run(array, start, stop), native)


def runs(elements: int) -> Iterator[tuple[int, int]]:
    """The starts and stops of runs that are small enough to stay in the cache."""
    return ((start, min(start + _RUN_ELEMENTS, elements)) for start in range(0, elements, _RUN_ELEMENTS))
