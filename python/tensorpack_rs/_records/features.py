"""The features of an Example: what to expect of one, and its values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._common import arguments, dtypes, indexing
from .._common import values as _values
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError, OutOfRangeError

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
        arguments.integer("a feature's size", math.prod(dim or 1 for dim in self.shape or ()), 0, 2**31)
        self._default = None if default is None else self._filled(_values.as_array(default))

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
        return self.dtype, self.shape, self.sequence, None if self._default is None else tuple(self._default)

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f", {self.shape}"
        default = "" if self.default is None else f", default={self.default!r}"
        return f'Feature("{self.dtype}"{shape}{default}{", sequence=True" * self.sequence})'


def values_as(kind: str, array: Array) -> FeatureValues:
    """Floats round to float32. Nothing else may change."""
    if kind == "bytes":
        return _values.strings(array)
    if kind == "int64":
        return np.ascontiguousarray(_values.numbers(array, "int64"), np.int64)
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
    array = _values.as_array(value)
    name = dtypes.name_of(array.dtype)
    kind = (
        "bytes" if name == "string" else "float32" if name in dtypes.FLOATS or "complex" in name else "int64"
    )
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
        start, stop = self.offsets[index % len(self) :][:2]
        if not isinstance(self.values, Ragged):
            return self.values[start:stop].copy()
        offsets = self.values.offsets[start : stop + 1]
        return Ragged(self.values.values[offsets[0] : offsets[-1]].copy(), offsets - offsets[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def padded(self, fill: Any = None) -> Array:
        """One array, with each row filled up to the longest: by default with 0, or `b""`."""
        values = self.values.padded(fill) if isinstance(self.values, Ragged) else self.values
        lengths = np.diff(self.offsets)
        padded = np.empty((len(self), lengths.max(initial=0), *values.shape[1:]), values.dtype)
        if fill is None:
            fill = b"" if values.dtype == object else 0
        filler = _values.as_array(fill)
        if filler.ndim:
            raise InvalidArgumentError(f"fill is one value, not an array of {filler.shape}")
        padded.fill(values_as("bytes" if values.dtype == object else values.dtype.name, filler)[0])
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
        return padded

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"
