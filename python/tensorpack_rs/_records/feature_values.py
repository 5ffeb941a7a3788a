"""Turns what a user passes into the values of a feature."""

from typing import Any, TypeAlias

import numpy as np

from .._common import dtypes
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError
from .._common.values import as_array, numbers, strings

FeatureValues: TypeAlias = "Array | list[bytes]"


def values_as(dtype: str, array: Array) -> FeatureValues:
    """The array as values of `dtype`. Floats are rounded. Any other loss is refused."""
    if dtype == "bytes":
        return strings(array)
    target = dtypes.numpy_dtype(dtype)
    if dtype not in dtypes.FLOATS:
        return np.ascontiguousarray(numbers(array, dtype), target)
    if array.dtype == target:
        return np.ascontiguousarray(array)
    if array.dtype.kind in "cOSUT":
        raise InvalidArgumentError(f"{array.dtype} values do not convert to {dtype}")
    with np.errstate(over="raise", under="ignore"):
        try:
            return np.ascontiguousarray(array, target)
        except FloatingPointError:
            raise InvalidArgumentError(f"a value is too large for {dtype}") from None


def infer(value: Any) -> tuple[str, FeatureValues]:
    """The kind of feature that holds `value`, and its values."""
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", [bytes(value)]
    if isinstance(value, list | tuple) and not value:
        return "unset", []
    array = as_array(value)
    name = dtypes.name_of(array.dtype)
    if name == "string":
        kind = "bytes"
    elif name in dtypes.FLOATS or "complex" in name:
        kind = "float32"
    else:
        kind = "int64"
    return kind, values_as(kind, array)
