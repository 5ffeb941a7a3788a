"""The features of an Example: what to expect of one, and its values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._common import arguments, dtypes, indexing
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError, OutOfRangeError
from .._common.values import as_array, numbers, strings

FeatureValues: TypeAlias = "Array | list[bytes]"

_KINDS = {"int64": "int64", "float32": "float32", "string": "bytes"}


class Feature:
    """What to read of one feature of an Example.

    `dtype` is "int64", "float32" or "bytes". `shape=()` is one value a record, and `shape=None` any
    number, which a batch holds as a `Ragged`. `default` stands in where the feature is absent.
    `sequence=True` reads a SequenceExample's feature list, each of whose steps has `shape`.
    """

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int] | int | None = None,
        *,
        default: Any = None,
        sequence: bool = False,
    ) -> None:
        kind = _KINDS.get(dtypes.resolve(dtype))
        if kind is None:
            raise InvalidArgumentError(f'a feature\'s dtype is "int64", "float32" or "bytes", not {dtype!r}')
        self.dtype = kind
        self.shape = None if shape is None else arguments.integers("shape", shape)
        self.default = default
        self.sequence = bool(sequence)
        self._count = None if self.shape is None else math.prod(self.shape)
        # A zero must not hide a dimension that is too large.
        nonzero_dims = [dim for dim in self.shape or () if dim]
        arguments.integer("a feature's size", math.prod(nonzero_dims), 0, 2**31)
        self._default = None if default is None else self._filled(as_array(default))

    def _filled(self, default: Array) -> FeatureValues:
        if self.shape is not None and default.shape != (self._count,):
            try:
                default = np.broadcast_to(default, self.shape)
            except ValueError:
                raise InvalidArgumentError(
                    f"a default of {default.shape} does not fit {self.shape}"
                ) from None
        return values_as(self.dtype, default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        default = None if self._default is None else tuple(self._default)
        return self.dtype, self.shape, self.sequence, default

    def __repr__(self) -> str:
        parts = [f'"{self.dtype}"']
        if self.shape is not None:
            parts.append(str(self.shape))
        if self.default is not None:
            parts.append(f"default={self.default!r}")
        if self.sequence:
            parts.append("sequence=True")
        return f"Feature({', '.join(parts)})"


def values_as(kind: str, array: Array) -> FeatureValues:
    """The array as the values of a feature of `kind`. Floats round to float32. Any other loss is refused."""
    if kind == "bytes":
        return strings(array)
    if kind == "int64":
        return np.ascontiguousarray(numbers(array, "int64"), np.int64)
    if array.dtype == np.float32:
        return np.ascontiguousarray(array)
    if array.dtype.kind in "cOSUT":
        raise InvalidArgumentError(f"{array.dtype} values do not convert to float32")
    with np.errstate(over="raise", under="ignore"):
        try:
            return np.ascontiguousarray(array, np.float32)
        except FloatingPointError:
            raise InvalidArgumentError("a value is too large for float32") from None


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


class Ragged:
    """Rows of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    For a feature list whose steps also vary in length, `values` is itself a `Ragged` of all the steps.
    """

    def __init__(self, values: "Array | Ragged", offsets: Array) -> None:
        self.values: Any = values
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        index = indexing.position(row)
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"row {index} is out of range for {len(self)} rows")
        if index < 0:
            index += len(self)
        start = self.offsets[index]
        stop = self.offsets[index + 1]
        if not isinstance(self.values, Ragged):
            return self.values[start:stop].copy()
        offsets = self.values.offsets[start : stop + 1]
        values = self.values.values[offsets[0] : offsets[-1]].copy()
        return Ragged(values, offsets - offsets[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def padded(self, fill: Any = None) -> Array:
        """One array, with each row filled up to the longest: by default with 0, or `b""`."""
        values = self.values.padded(fill) if isinstance(self.values, Ragged) else self.values
        lengths = np.diff(self.offsets)
        padded = np.empty((len(self), lengths.max(initial=0), *values.shape[1:]), values.dtype)
        if fill is None:
            fill = b"" if values.dtype == object else 0
        filler = as_array(fill)
        if filler.ndim:
            raise InvalidArgumentError(f"fill is one value, not an array of {filler.shape}")
        kind = "bytes" if values.dtype == object else values.dtype.name
        padded.fill(values_as(kind, filler)[0])
        has_value = np.arange(padded.shape[1]) < lengths[:, None]
        padded[has_value] = values
        return padded

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"
