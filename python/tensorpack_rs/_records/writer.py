"""Writing TFRecord files."""

import warnings
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._common import arguments
from .._common.arguments import Path, StorageOptions
from .._common.errors import InvalidArgumentError, brief
from .._common.publishing import Publisher
from . import feature_values


class TFRecordWriter(Publisher):
    """Writes a TFRecord file, whose `compression` is None, "gzip" or "zlib".

    `close()` publishes it. An exception in `with`, `abort()` or garbage collection discards it.
    """

    def __init__(
        self,
        path: Path,
        *,
        compression: str | None = None,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        target = arguments.location(path, storage_options)
        path = target.path
        if not compression and path.endswith(".gz"):
            warnings.warn(
                f'{path!r} will not be compressed: pass compression="gzip"', RuntimeWarning, stacklevel=2
            )
        self._writer = _native.RecordWriter(target, arguments.compression(compression), bool(durable))
        super().__init__(path, self._writer.abort)

    def write(self, record: bytes | bytearray | memoryview | Mapping[str, Any]) -> None:
        """Adds bytes as they are, or a dict as an Example.

        In a dict, integers and bools become int64, floats round to float32, text becomes UTF-8, and
        arrays are flattened.
        """
        with self._lock:
            self._require_open()
            if isinstance(record, bytes | bytearray | memoryview):
                self._writer.write(bytes(record))
            elif isinstance(record, Mapping):
                self._writer.write_example([self._feature(name, value) for name, value in record.items()])
            else:
                raise InvalidArgumentError(f"a record is bytes or a dict, not {type(record).__name__}")

    def _feature(self, name: str, value: Any) -> tuple[str, str, feature_values.FeatureValues]:
        try:
            name = arguments.name(name)
            kind, values = feature_values.infer(value)
            return name, kind, values
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"feature {brief(name)}: {error}")._at(self._path) from None

    def _publish(self) -> None:
        self._writer.finish()
