"""`Feature`, which describes how to read one feature of an Example."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from .._common import arguments, dtypes
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError, brief
from .._common.pickles import Picklable
from .._common.values import as_array
from .feature_values import FeatureValues, values_as
from .ragged import Ragged

# The dtypes that an Example's own three kinds of values convert to.
_UNENCODED = {"bytes", "bool", "bfloat16", "float16", "float32", "float64", *dtypes.INTEGERS}
_ENCODINGS = (None, "raw", "zlib", "tensor", "image")
_MOST_CHANNELS = {"uint8": 4, "uint16": 4, "float32": 1}

_Shape: TypeAlias = tuple[int | None, ...]


class Feature(Picklable):
    """Describes how to read one feature of an Example.

    `dtype` is "bytes", an integer or bool type for stored int64 values, or a float type for stored float32
    values. A value that the dtype cannot hold exactly is an error.

    `shape=()` means one value a record. `shape=None` means any number of values, and `(-1, 4)` any number of
    rows; a batch holds either as a `Ragged`. `default` is used where a record lacks the feature.
    `sequence=True` reads a SequenceExample's feature list, each of whose steps has `shape`.

    `encoding` decodes an array that is stored as bytes:

    - "raw": its little-endian elements.
    - "zlib": the same, compressed.
    - "tensor": a TensorProto.
    - "image": a JPEG, PNG, GIF, BMP or WebP image, decoded to `(height, width, channels)`.

    A size of None in `shape` may differ from one value to the next, and a batch is then an object array of
    arrays. An image may have several such sizes, and a "raw" or "zlib" array one.
    """

    _PICKLE_KIND = "Feature"
    _PICKLED: ClassVar = {
        "dtype": "dtype",
        "shape": "shape",
        "default": "default",
        "sequence": "sequence",
        "encoding": "encoding",
        "filled_default": "_default",
    }
    # Only pickles of the first release have this.
    _NOT_PICKLED = ("_count",)

    # The default for pickles of the first release, which lack this attribute.
    encoding: str | None = None

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int | None] | int | None = None,
        *,
        default: Any = None,
        sequence: bool = False,
        encoding: str | None = None,
    ) -> None:
        name = dtypes.resolve(dtype)
        self.dtype = "bytes" if name == "string" else name
        if encoding not in _ENCODINGS:
            raise InvalidArgumentError(
                f'encoding is None, "raw", "zlib", "tensor" or "image", not {brief(encoding)}'
            )
        if encoding is None and self.dtype not in _UNENCODED:
            raise InvalidArgumentError(f"an Example stores no {self.dtype} values, except with an encoding")
        if encoding in ("raw", "zlib") and self.dtype == "bytes":
            raise InvalidArgumentError(f'encoding="{encoding}" needs the dtype of the array, not "bytes"')
        if encoding == "image" and shape is None:
            shape = (None, None, None)
        self.shape = None if shape is None else _checked_shape(shape, encoding)
        if self.shape is not None and encoding == "image":
            _check_image(self.dtype, self.shape)
        self.default = default
        self.sequence = bool(sequence)
        self.encoding = encoding
        self._default = None if default is None else self._default_values(default)

    def _default_values(self, default: Any) -> FeatureValues:
        filled = self._filled(as_array(default))
        try:
            return values_as(self.dtype, filled)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"default={brief(default)}: {error}") from None

    def _filled(self, default: Array) -> Array:
        """Reshapes or broadcasts `default` to the feature's shape."""
        if self.shape is None:
            return default
        if None in self.shape:
            raise InvalidArgumentError(f"a default needs a shape of known sizes, not {self.shape}")
        shape = tuple(size for size in self.shape if size is not None)
        try:
            is_ragged = shape[:1] == (-1,)
            if default.ndim == 1 and (is_ragged or len(default) == math.prod(shape)):
                return default.reshape(shape)
            if is_ragged:
                rows = len(default) if default.ndim == len(shape) else 1
                return np.broadcast_to(default, (rows, *shape[1:]))
            return np.broadcast_to(default, shape)
        except ValueError:
            raise InvalidArgumentError(f"a default of {default.shape} does not fit {shape}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        default: object = self._default
        if isinstance(default, np.ndarray):
            # As bytes, a NaN equals itself.
            default = default.tobytes()
        elif isinstance(default, list):
            default = tuple(default)
        return self.dtype, self.shape, self.sequence, self.encoding, default

    def __repr__(self) -> str:
        parts = [f'"{self.dtype}"']
        if self.shape is not None:
            parts.append(str(self.shape))
        if self.default is not None:
            parts.append(f"default={self.default!r}")
        if self.sequence:
            parts.append("sequence=True")
        if self.encoding is not None:
            parts.append(f'encoding="{self.encoding}"')
        return f"Feature({', '.join(parts)})"


class Constraint(NamedTuple):
    """A rule from a data set's description that the feature `name` must meet, besides dtype and shape.

    - "rows": each record has from `sizes[0]` to `sizes[1]` rows of it.
    - "row_lengths": its number of rows is the sum of the values of the feature `other`.
    - "shapes": the feature `other` holds the shapes of its arrays, and those fit `sizes`.
    """

    kind: Literal["rows", "row_lengths", "shapes"]
    name: str
    other: str = ""
    sizes: _Shape = ()


def _checked_shape(shape: Any, encoding: str | None) -> _Shape:
    listed = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if encoding not in ("raw", "zlib", "image") and any(dim is None for dim in listed):
        raise InvalidArgumentError(
            f"each item of shape is an integer, unlike in {brief(listed)}: write -1 for any number of rows"
        )
    dims = tuple(
        None if dim is None else arguments.integer("each item of shape", dim, lowest=-1) for dim in listed
    )
    if -1 in dims[1:]:
        advice = ": a size that differs between images is None" if encoding == "image" else ""
        raise InvalidArgumentError(f"only the first item of a shape may be -1, unlike in {dims}{advice}")
    if (-1 in dims or None in dims) and 0 in dims:
        raise InvalidArgumentError(f"the rows of {dims} have no values, so they cannot be counted")
    if encoding != "image" and dims.count(None) > 1:
        raise InvalidArgumentError(f"the length of a value gives only one unknown size, but {dims} has more")
    # A zero must not hide a dimension that is too large.
    arguments.integer("a feature's size", math.prod(dim for dim in dims if dim and dim > 0), 0, 2**31)
    return dims


def _check_image(dtype: str, shape: _Shape) -> None:
    if dtype not in _MOST_CHANNELS:
        raise InvalidArgumentError(f"an image is uint8, uint16 or float32, not {dtype}")
    sizes = shape[1:] if shape[:1] == (-1,) else shape
    if len(sizes) < 2 or None in sizes[:-3] or 0 in sizes:
        raise InvalidArgumentError(f"the shape of images ends in height, width and channels, unlike {shape}")
    channels = sizes[-1] if len(sizes) > 2 else 1
    if channels is not None and channels > _MOST_CHANNELS[dtype]:
        raise InvalidArgumentError(f"no {dtype} image has {channels} channels, as the shape {shape} says")


def checked_features(features: object) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not all(isinstance(one, Feature) for one in features.values()):
        raise InvalidArgumentError('features is a dict from names to tensorpack_rs.Feature, or "infer"')
    return {arguments.name(name): feature for name, feature in features.items()}


def named_columns(names: Iterable[str], columns: list[Any]) -> dict[str, Any]:
    """Turns the native columns of a batch into a dict by name. Each (values, offsets) becomes a `Ragged`."""
    columns = [_ragged(*column) if type(column) is tuple else column for column in columns]
    return dict(zip(names, columns, strict=True))


def _ragged(values: Any, offsets: Array) -> Ragged:
    return Ragged(_ragged(*values) if type(values) is tuple else values, offsets)
