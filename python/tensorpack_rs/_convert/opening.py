"""Opens what `convert` and the commands read: any tensor file, or an `.npz`."""

from .._common import arguments
from .._common.arguments import Paths
from .._tensors import reader
from .source import Source


def open_source(path: Paths) -> Source:
    from . import npz

    if arguments.is_path(path) and npz.is_npz(arguments.path(path)):
        return npz.Archive(arguments.path(path))
    # Mapped pages would count as the process's memory, and each byte is wanted only once.
    return reader.open(path, mmap=False)._reader
