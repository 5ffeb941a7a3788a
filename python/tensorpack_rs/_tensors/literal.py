"""XLA packed literals."""

from collections.abc import Sequence
from typing import Any, Self

from .. import _native
from .._common import arguments, dtypes
from .._common.arguments import Path
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError


class PackedLiteralReader:
    """Reads arrays that lie end to end in a file, with no header. Pickling keeps the cursor."""

    def __init__(self, path: Path) -> None:
        self._path = arguments.path(path)
        self._open_reader: _native.LiteralReader | None = _native.LiteralReader(self._path, None, 0)

    @property
    def _reader(self) -> _native.LiteralReader:
        reader = self._open_reader
        if reader is None:
            raise InvalidArgumentError(f"{self._path}: the file is closed")
        return reader

    def read(
        self, shape: Sequence[int], dtype: Any = "float32", layout: Sequence[int] | None = None
    ) -> Array:
        """The next array, with its strides as stored. After an error the cursor is where it was.

        `layout` lists the dimensions from minor to major, and is row-major by default.
        """
        dims = arguments.integers("shape", shape)
        axes = list(range(len(dims)))
        major_first = axes
        if layout is not None:
            major_first = list(reversed(arguments.integers("layout", layout)))
        if sorted(major_first) != axes:
            raise InvalidArgumentError(f"layout {layout} does not list each of {len(dims)} dimensions once")
        stored = self._read(dtype, [dims[axis] for axis in major_first])
        return stored.transpose([major_first.index(axis) for axis in axes])

    def _read(self, dtype: Any, shape: list[int]) -> Array:
        parsed = dtypes.parse(dtype)
        if parsed.hasobject or parsed.subdtype or not parsed.itemsize:
            raise InvalidArgumentError(f"a literal cannot have dtype {dtype!r}")
        if parsed.isnative and parsed.name in dtypes.NUMBERS:
            return self._reader.read(parsed.name, shape)
        raw = self._reader.read("uint8", [*shape, parsed.itemsize])
        array = raw.reshape(-1).view(parsed).reshape(shape)
        return array.astype(parsed.newbyteorder("="), copy=False)

    def is_exhausted(self) -> bool:
        """Whether every byte has been read."""
        return self._reader.is_exhausted()

    def close(self) -> None:
        """Lets go of the file."""
        self._open_reader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> Any:
        return self._reader.state()

    def __setstate__(self, state: Any) -> None:
        path, stamp, cursor = state
        self._open_reader = _native.LiteralReader(path, stamp, cursor)
        self._path = path
