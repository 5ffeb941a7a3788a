"""Turns what a user passes into an array of a tensor dtype, without loss or not at all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import dtypes
from .dtypes import Array
from .errors import InvalidArgumentError

# Every integer below this is a float64.
_EXACT_FLOATS = 2**53


def as_array(value: Any) -> Array:
    """Like `np.asarray`, which would drop a mask or trailing NULs, and turn integers into floats."""
    if type(value) is np.ndarray:
        return value
    first = value
    for _ in range(64):
        if not _is_nested(first) or not first:
            break
        first = first[0]
    for part in value if _is_nested(value) and isinstance(first, np.ndarray) else [value]:
        if isinstance(part, np.ndarray) and np.any(getattr(part, "mask", False)):
            raise InvalidArgumentError("the array has masked elements: fill them first")
    try:
        array = np.asarray(value, dtype=object if isinstance(first, bytes | str) else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the value is no array: {error}") from None
    if _is_nested(value) and array.dtype.kind in "SU":
        return np.asarray(value, dtype=object)
    if _is_nested(value) and array.dtype.kind in "fc" and array.size:
        may_be_integers = np.asarray(first).dtype.kind in "iu"
        if may_be_integers or (abs(array) >= np.float64(_EXACT_FLOATS)).any():
            return _unrounded(_python_numbers(np.asarray(value, dtype=object)), array)
    return array


def _is_nested(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def _python_numbers(array: Array) -> Array:
    """Python compares its numbers exactly, where NumPy would first round an integer to a float."""
    leaves = (
        leaf.item() if isinstance(leaf, np.generic | np.ndarray) and not leaf.ndim else leaf
        for leaf in array.flat
    )
    return np.fromiter(leaves, object, array.size).reshape(array.shape)


def _unrounded(exact: Array, floats: Array) -> Array:
    """NumPy makes floats of integers that mix signed with unsigned. Objects come back if no dtype fits."""
    if not all(isinstance(leaf, int) for leaf in exact.flat):
        return floats if ((exact == floats.astype(object)) | np.isnan(floats)).all() else exact
    fitting = (_converted(exact, np.dtype(name)) for name in ("int64", "uint64"))
    return next((array for array in fitting if array is not None), exact)


def strings(array: Array) -> list[bytes]:
    """The elements of a string tensor. Text becomes UTF-8."""
    elements: list[Any] = array.reshape(-1).tolist()
    if set(map(type, elements)) <= {bytes}:
        return elements
    return [_encoded(element) for element in elements]


def _encoded(element: object) -> bytes:
    if isinstance(element, bytes | bytearray):
        return bytes(element)
    if not isinstance(element, str):
        kind = type(element).__name__
        raise InvalidArgumentError(
            f"the elements are neither all strings nor all of one dtype: one is {kind}"
        )
    try:
        return element.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"a string has no UTF-8 form: {error}") from None


def numbers(array: Array, name: str) -> Array:
    """The array as dtype `name`. Its strides and byte order may stay as they are."""
    target = dtypes.numpy_dtype(name)
    if array.dtype == target:
        return array
    if array.dtype.names:
        array = array[dtypes.name_of(array.dtype)]
    if array.dtype.name == target.name:
        return array
    converted = _converted(array, target) if array.size else np.empty(array.shape, target)
    if converted is None:
        raise InvalidArgumentError(f"these {array.dtype} values do not convert to {name} without loss")
    return converted


def _converted(array: Array, target: dtypes.DType) -> "Array | None":
    if array.dtype == object:
        array = _python_numbers(array)
        try:
            converted = array.astype(target)
        except (TypeError, ValueError, OverflowError):
            return None
        return converted if (dtypes.widened(converted).astype(object) == array).all() else None
    if array.dtype.kind in "SUT":
        return None
    source = array if array.dtype.kind in "iu" else dtypes.widened(array)
    if source.dtype.kind == "c" and target.kind != "c":
        if source.imag.any():
            return None
        source = source.real
    with np.errstate(all="ignore"):
        converted = source.astype(target)
        result = dtypes.widened(converted)
        # NumPy compares a 64-bit integer with a float as two floats, so the way back must agree too.
        back = (result if source.dtype.kind == "c" else result.real).astype(source.dtype)
        is_same = np.array_equal(result, source, equal_nan=True) and np.array_equal(
            back, source, equal_nan=True
        )
    return converted if is_same and _is_in_range(source, result) and _is_in_range(result, source) else None


def _is_in_range(values: Array, other: Array) -> bool:
    """Some processors saturate a float that is too large for an integer, which then compares equal."""
    return other.dtype.kind not in "iu" or int(values.real.max()) <= np.iinfo(other.dtype).max


def flat_run(array: Array, start: int, stop: int) -> Array:
    """Elements `start:stop` in row-major order, copying little more than those."""
    if array.ndim <= 1 or array.flags.c_contiguous:
        return array.reshape(-1)[start:stop]
    row = array.size // len(array)
    first, last = start // row, (stop - 1) // row
    if first == last:
        return flat_run(array[first], start - first * row, stop - first * row)
    if row > stop - start:
        return np.concatenate([flat_run(array, start, last * row), flat_run(array, last * row, stop)])
    return array[first : last + 1].reshape(-1)[start - first * row : stop - first * row]
