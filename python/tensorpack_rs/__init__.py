"""Read and write TensorFlow's checkpoints and record files, without TensorFlow."""

from . import _native
from ._convert import convert
from ._errors import (
    DataLossError,
    Error,
    FormatError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    UnimplementedError,
)
from ._features import Feature, Ragged
from ._literal import PackedLiteralReader
from ._loader import Loader
from ._reader import load, open
from ._record_writer import TFRecordWriter
from ._records import FixedLengthRecords, TFRecords
from ._threads import set_threads
from ._writer import Writer, merge_shards, pack_graph, save

__version__ = _native.VERSION

__all__ = [
    "DataLossError",
    "Error",
    "Feature",
    "FixedLengthRecords",
    "FormatError",
    "InvalidArgumentError",
    "Loader",
    "NotFoundError",
    "OutOfRangeError",
    "PackedLiteralReader",
    "Ragged",
    "TFRecordWriter",
    "TFRecords",
    "UnimplementedError",
    "Writer",
    "convert",
    "load",
    "merge_shards",
    "open",
    "pack_graph",
    "save",
    "set_threads",
]

# Tracebacks and pickles then name the public place, so the private modules are free to change.
for _name in __all__:
    globals()[_name].__module__ = __name__
