"""Read and write TensorFlow's checkpoints and record files, without TensorFlow."""

from . import _native
from ._common.errors import (
    DataLossError,
    Error,
    FormatError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    UnimplementedError,
)
from ._common.threads import set_threads
from ._convert.api import convert
from ._records.examples import encode_examples, parse_examples
from ._records.features import Feature
from ._records.loader import Loader
from ._records.mix import Mix
from ._records.ragged import Ragged
from ._records.readers import FixedLengthRecords, TFRecords
from ._records.writer import TFRecordWriter
from ._tensors.literal import PackedLiteralReader
from ._tensors.reader import load, open
from ._tensors.writer import Writer, merge_shards, pack_graph, save

__version__ = _native.VERSION

__all__ = [
    "DataLossError",
    "Error",
    "Feature",
    "FixedLengthRecords",
    "FormatError",
    "InvalidArgumentError",
    "Loader",
    "Mix",
    "NotFoundError",
    "OutOfRangeError",
    "PackedLiteralReader",
    "Ragged",
    "TFRecordWriter",
    "TFRecords",
    "UnimplementedError",
    "Writer",
    "convert",
    "encode_examples",
    "load",
    "merge_shards",
    "open",
    "pack_graph",
    "parse_examples",
    "save",
    "set_threads",
]

# Tracebacks and pickles then name the public place, so the private modules are free to change.
for _name in __all__:
    globals()[_name].__module__ = __name__
