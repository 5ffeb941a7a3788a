"""Opens what `convert` and the commands read: any tensor file, or an `.npz`."""

from typing import TYPE_CHECKING, TypeAlias

from . import _arguments, _native, _reader
from ._arguments import Paths

if TYPE_CHECKING:
    from ._npz import Archive

Source: TypeAlias = "_native.Reader | Archive"


def open_source(path: Paths) -> Source:
    from . import _npz

    if _arguments.is_path(path) and _npz.is_npz(_arguments.path(path)):
        return _npz.Archive(_arguments.path(path))
    # Mapped pages would count as the process's memory, and each byte is wanted only once.
    return _reader.open(path, mmap=False)._reader
