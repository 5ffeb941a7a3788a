"""Reading record files, in order or by index."""

import abc
import warnings
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from .. import _native
from .._common import arguments, dtypes, indexing
from .._common.arguments import Path, Paths, StorageOptions
from .._common.dtypes import DType
from .._common.errors import Error, InvalidArgumentError
from .features import Feature, Ragged

_INT64 = np.dtype(np.int64)


class Records(abc.ABC):
    """A sequence of records over several files."""

    _index_dir: str | None = None
    # Pickles of the first release have neither of these.
    _cache_dir: str | None = None
    _storage: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        paths: Paths,
        *,
        takes_folders: bool,
        compression: str | None,
        mmap: bool,
        cache_dir: Path | None,
        storage_options: StorageOptions,
    ) -> None:
        self._storage = arguments.storage(storage_options)
        self._files = _native.RecordFiles.resolve(arguments.paths(paths), takes_folders, self._storage)
        self._compression = arguments.compression(compression)
        self._mmap = bool(mmap)
        self._cache_dir = None if cache_dir is None else arguments.location(cache_dir).spelling
        self._records = self._open()
        self._records.check_options()

    def _open_files(self) -> _native.RecordFiles:
        return _native.RecordFiles(
            self._files,
            compression=self._compression,
            mmap=self._mmap,
            cache_dir=self._cache_dir,
            index_dir=self._index_dir,
            storage=dict(self._storage),
        )

    @abc.abstractmethod
    def _open(self) -> _native.Records: ...

    @abc.abstractmethod
    def _batch(self, columns: list[Any]) -> Any:
        """The public form of a native batch."""

    def __len__(self) -> int:
        return self._records.count()

    def __getitem__(self, index: Any) -> Any:
        """One record for an integer, and a batch for a slice or an array of integers."""
        is_contiguous_int64 = type(index) is np.ndarray and index.dtype is _INT64 and index.strides == (8,)
        if is_contiguous_int64:
            numbers = index
        elif isinstance(index, slice):
            steps = indexing.steps(index, len(self))
            step = steps.step if len(steps) > 1 else 1
            return self._batch(self._records.gather_steps(steps.start, step, len(steps)))
        elif indexing.is_listed(index) and not isinstance(index, tuple):
            numbers = indexing.positions(index, self)
            if numbers.ndim != 1:
                raise InvalidArgumentError(
                    f"an array of record numbers has one dimension, not {numbers.ndim}"
                )
        else:
            numbers = np.array([indexing.position(index)], np.int64)
            return _row(self[numbers], 0)
        return self._batch(self._records.gather(numbers))

    def __iter__(self) -> Iterator[Any]:
        """Streams the records in order. Damage raises after the records before it."""
        return self._stream(salvage=False)

    def _stream(self, salvage: bool) -> Iterator[Any]:
        cursor = _native.Cursor(self._records, salvage)
        while True:
            step = cursor.advance()
            if step is None:
                return
            if isinstance(step, Error):
                warnings.warn(str(step), RuntimeWarning, stacklevel=2)
                continue
            count, columns = step
            batch = self._batch(columns)
            if isinstance(batch, list):
                yield from batch
            else:
                for row in range(count):
                    yield _row(batch, row)

    def key(self, index: int) -> str:
        """`<file>:<record number in it>`, with the file named as it was given."""
        return self._records.key(indexing.position(index))

    def __repr__(self) -> str:
        _, first_label, _ = self._files[0]
        files = repr(first_label)
        if len(self._files) > 1:
            files += f" and {len(self._files) - 1} more files"
        return f"<{type(self).__name__} {files}>"

    def __getstate__(self) -> dict[str, Any]:
        # With the index, no worker has to scan the files again.
        return {**vars(self), "_records": self._records.export_index()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._records = self._open()
        if state["_records"] is not None:
            self._records.adopt_index(state["_records"])


def _row(batch: Any, row: int) -> Any:
    """A record with memory of its own, so that keeping it does not keep the batch."""
    if isinstance(batch, dict):
        return {name: _row(column, row) for name, column in batch.items()}
    record = batch[row]
    is_view = type(batch) is np.ndarray and batch.ndim > 1
    return record.copy() if is_view else record


class FixedLengthRecords(Records):
    """Records of one size, in a file, a glob or a list of files.

    A record is `uint8[record_bytes]`, or has the size and form of `dtype`: a structured one gives a
    dict of arrays. Records start every `hop_bytes`, or else lie end to end, and then bytes left
    over are an error unless `drop_partial`. `compression` is "auto", None, "gzip" or "zlib".
    `cache_dir` keeps a plain local copy of each remote or compressed file.
    """

    def __init__(
        self,
        paths: Paths,
        record_bytes: int | None = None,
        *,
        dtype: Any = None,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        hop_bytes: int = 0,
        compression: str | None = "auto",
        drop_partial: bool = False,
        mmap: bool = True,
        cache_dir: Path | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if dtype is None and record_bytes is None:
            raise InvalidArgumentError("give record_bytes or dtype")
        self._dtype = None if dtype is None else dtypes.parse(dtype)
        size = record_bytes if self._dtype is None else self._dtype.itemsize
        if record_bytes not in (None, size):
            raise InvalidArgumentError(
                f"record_bytes is {record_bytes}, but dtype {self._dtype} has {size} bytes: "
                'a dtype is that of a whole record, such as ("<u2", (1024,))'
            )
        if self._dtype is not None and self._dtype.hasobject:
            raise InvalidArgumentError("a record's dtype cannot hold objects")
        self._sizes = (
            arguments.integer("record_bytes", size, lowest=1),
            arguments.integer("header_bytes", header_bytes),
            arguments.integer("footer_bytes", footer_bytes),
            arguments.integer("hop_bytes", hop_bytes),
        )
        self._drop_partial = bool(drop_partial)
        super().__init__(
            paths,
            takes_folders=False,
            compression=compression,
            mmap=mmap,
            cache_dir=cache_dir,
            storage_options=storage_options,
        )

    def _open(self) -> _native.Records:
        dtype = self._dtype
        record_bytes, header_bytes, footer_bytes, hop_bytes = self._sizes
        self._names = None if dtype is None else dtype.names
        forms: list[tuple[DType, tuple[int, ...]]]
        if dtype is None:
            bounds = [(0, record_bytes)]
            forms = [(np.dtype(np.uint8), (record_bytes,))]
        else:
            fields = _fields(dtype)
            bounds = [(offset, offset + field.itemsize) for field, offset in fields]
            forms = [_form(field) for field, _ in fields]
        self._is_native = all(element == element.newbyteorder("=") for element, _ in forms)
        return _native.Records.fixed(
            self._open_files(),
            record=record_bytes,
            headers=[header_bytes] * len(self._files),
            footer=footer_bytes,
            hop=hop_bytes,
            drop_partial=self._drop_partial,
            fields=bounds,
            forms=forms,
        )

    def _batch(self, columns: list[Any]) -> Any:
        if not self._is_native:
            columns = [column.astype(column.dtype.newbyteorder("="), copy=False) for column in columns]
        if not self._names:
            return columns[0]
        return dict(zip(self._names, columns, strict=True))


def _fields(dtype: DType) -> list[tuple[DType, int]]:
    """The dtype and offset of each field. A dtype without fields counts as one field."""
    if not dtype.fields:
        return [(dtype, 0)]
    return [dtype.fields[name][:2] for name in dtype.names or ()]


def _form(dtype: DType) -> tuple[DType, tuple[int, ...]]:
    """The element and shape of a dtype, through any nesting of subarrays."""
    if dtype.subdtype is None:
        return dtype, ()
    element, inner = _form(dtype.base)
    return element, (*dtype.shape, *inner)


class TFRecords(Records):
    """TFRecord files: one, a glob, a folder, `name@16` for sixteen shards, or a list of those.

    Without `features` a record is `bytes` and a batch a list. With a dict of `Feature`s a record is
    a dict and a batch a dict of arrays. Iteration needs no index. `len` and indexing scan the files
    once, and `index_dir` keeps that scan. `compression` is "auto", None, "gzip", "zlib" or "snappy".
    `cache_dir` keeps a plain local copy of each remote or compressed file.
    """

    def __init__(
        self,
        paths: Paths,
        features: Mapping[str, Feature] | None = None,
        *,
        compression: str | None = "auto",
        verify: bool = True,
        index_dir: Path | None = None,
        mmap: bool = True,
        cache_dir: Path | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._features = None if features is None else _checked_features(features)
        self._verify = bool(verify)
        if index_dir is not None:
            self._index_dir = arguments.location(index_dir, storage_options).spelling
        super().__init__(
            paths,
            takes_folders=True,
            compression=compression,
            mmap=mmap,
            cache_dir=cache_dir,
            storage_options=storage_options,
        )

    def _open(self) -> _native.Records:
        specs = None
        forms = None
        if self._features is not None:
            specs = []
            forms = []
            for name, feature in self._features.items():
                specs.append((name, feature.dtype, feature._count, feature._default, feature.sequence))
                element = np.dtype(object if feature.dtype == "bytes" else feature.dtype)
                forms.append((element, feature.shape or ()))
        return _native.Records.tfrecord(self._open_files(), verify=self._verify, features=specs, forms=forms)

    def _batch(self, columns: list[Any]) -> Any:
        if self._features is None:
            return columns
        columns = [_ragged(*column) if type(column) is tuple else column for column in columns]
        return dict(zip(self._features, columns, strict=True))

    def salvage(self) -> Iterator[Any]:
        """Iterates past damage, to the next sound record, with a `RuntimeWarning` of what was lost."""
        return self._stream(salvage=True)


def _checked_features(features: object) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not all(isinstance(one, Feature) for one in features.values()):
        raise InvalidArgumentError("features is a dict from names to tensorpack_rs.Feature")
    return {arguments.name(name): feature for name, feature in features.items()}


def _ragged(values: Any, levels: list[Any]) -> Any:
    for offsets in reversed(levels):
        values = Ragged(values, offsets)
    return values
