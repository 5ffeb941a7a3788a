"""Opens what `convert` and the commands read: any tensor file, or an `.npz`."""

import io
from typing import Any

from .. import _native
from .._common import arguments, files
from .._common.arguments import StorageOptions
from .._common.errors import FormatError
from .._tensors import file_objects, reader
from .._tensors.file_objects import Readable
from .source import Source


def open_source(path: Readable, storage_options: StorageOptions = None) -> Source:
    from . import npz

    source: Any = file_objects.resolve(path)
    try:
        # Mapped pages would count as the process's memory, and each byte is wanted only once.
        return reader.open(source, mmap=False, storage_options=storage_options)._reader
    except FormatError:
        found = _as_one_file(source, storage_options)
        if found is None or not npz.is_npz(*found):
            raise
    return npz.Archive(*found)


def _as_one_file(source: object, storage_options: StorageOptions) -> tuple[str, io.BufferedIOBase] | None:
    if isinstance(source, file_objects.Content):
        return source.name, io.BytesIO(source.data)
    if not isinstance(source, str):
        return None
    location = arguments.location(source, storage_options)
    return (location.path, files.open_input(location)) if location.is_file() else None


def notices(source: Source) -> list[str]:
    """What a user should hear of what was opened."""
    if isinstance(source, _native.Reader) and source.is_lone_shard():
        return [f"{source.path} is one shard of a set: pass its folder or its index for all the tensors"]
    return []
