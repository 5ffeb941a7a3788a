"""Opens what `convert` and the commands read: any tensor file, or an `.npz`."""

from .._common import arguments
from .._common.arguments import Paths, StorageOptions
from .._common.errors import FormatError
from .._tensors import reader
from .source import Source


def open_source(path: Paths, storage_options: StorageOptions = None) -> Source:
    from . import npz

    try:
        # Mapped pages would count as the process's memory, and each byte is wanted only once.
        return reader.open(path, mmap=False, storage_options=storage_options)._reader
    except FormatError:
        location = arguments.location(path, storage_options) if arguments.is_path(path) else None
        if location is None or not npz.is_npz(location):
            raise
    return npz.Archive(location)
