"""Reading record files, in order or by index."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from .. import _native
from .._common import arguments, dtypes
from .._common.arguments import Path, Paths, StorageOptions
from .._common.dtypes import DType
from .._common.errors import InvalidArgumentError
from .._common.pickles import Picklable, Values
from . import closing
from .features import Constraint, Feature, checked_features, named_columns
from .inference import inferred_features, is_infer, scalar_names
from .npy import NpyShards, npy_shards
from .sequence import Records
from .tables import FileReader


class Form(NamedTuple):
    """The name, dtype and shape of one column of a batch, such as a field of a fixed-length record."""

    name: str
    element: DType
    row_shape: tuple[int, ...]
    levels: int = 0
    has_shaped_arrays: bool = False


@dataclass
class ListedFiles:
    """The files that a data set's description lists in a folder. The names are literal, never globs."""

    folder: _native.Location
    names: list[str]

    def __iter__(self) -> Iterator[str]:
        return (self.folder.join(name).spelling for name in self.names)


class FileRecords(Picklable, Records):
    """All the records of several files."""

    _PICKLED: ClassVar = {
        "files": "_files",
        "compression": "_compression",
        "mmap": "_mmap",
        "cache_dir": "_cache_dir",
        "index_dir": "_index_dir",
    }
    _NOT_PICKLED: ClassVar[tuple[str, ...]] = ("_storage", "_records", *closing.ATTRIBUTES)

    _index_dir: str | None = None
    # Defaults for pickles of the first release, which lack these two attributes.
    _cache_dir: str | None = None
    _storage: Mapping[str, str] = MappingProxyType({})
    # Only Examples have features.
    _features: dict[str, Feature] | None = None
    # None unless the features were inferred. Then it names those with one value wherever they are present.
    _scalars: Sequence[str] | None = None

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
        if isinstance(paths, ListedFiles):
            self._files = _native.RecordFiles.listed(paths.folder, paths.names)
        else:
            self._files = _native.RecordFiles.resolve(arguments.paths(paths), takes_folders, self._storage)
        self._compression = arguments.compression(compression)
        self._mmap = bool(mmap)
        self._cache_dir = None if cache_dir is None else arguments.location(cache_dir).spelling
        self._infer()
        self._records = self._open()
        self._records.check_options()

    def _open_files(self) -> _native.RecordFiles:
        self._require_open()
        return _native.RecordFiles(
            self._files,
            compression=self._compression,
            mmap=self._mmap,
            cache_dir=self._cache_dir,
            index_dir=self._index_dir,
            storage=dict(self._storage),
        )

    @abc.abstractmethod
    def _infer(self) -> None:
        """Reads from the files what the caller did not specify: the features, or the dtype."""

    @abc.abstractmethod
    def _open(self) -> _native.Records: ...

    @abc.abstractmethod
    def _decoder_of(self, features: dict[str, Feature] | None, optional: bool = False) -> _native.Records:
        """Opens the same files again, to give these features or, for None, each record's bytes."""

    def _readers(self) -> list[FileReader]:
        return [self]

    def __repr__(self) -> str:
        _, first_label, _ = self._files[0]
        files = repr(first_label)
        if len(self._files) > 1:
            files += f" and {len(self._files) - 1} more files"
        return f"<{type(self).__name__} {files}>"

    def _pickle_values(self) -> Values:
        # With the index, no worker has to scan the files again.
        values = {"storage_options": dict(self._storage), "index": self._records.export_index()}
        return super()._pickle_values() | values

    def _unpickle(self, values: Values) -> None:
        super()._unpickle(values)
        self._storage = values["storage_options"]
        self._reopen(values["index"])

    def _unpickle_released(self, state: Any) -> None:
        super()._unpickle_released(state)
        self._reopen(state["_records"])

    def _reopen(self, index: list[bytes] | None) -> None:
        self._records = self._open()
        if index is not None:
            self._records.adopt_index(index)


class FixedLengthRecords(FileRecords):
    """Reads records that all have the same size, from a file, a glob or a list of files.

    - With `record_bytes`, a record is `uint8[record_bytes]`.
    - With `dtype`, a record is one value of that dtype. A structured dtype gives a dict of arrays.
    - With neither, the files are .npy files and the records are their rows.

    `header_bytes` and `footer_bytes` are skipped in each file. With `hop_bytes`, a record starts every that
    many bytes. Without it the records lie end to end, and leftover bytes are an error unless
    `drop_partial=True`.

    `compression` is "auto", None, "gzip" or "zlib". `cache_dir` keeps an uncompressed local copy of each
    remote or compressed file.
    """

    _PICKLE_KIND = "FixedLengthRecords"
    _PICKLED: ClassVar = {
        **FileRecords._PICKLED,
        "dtype": "_dtype",
        "sizes": "_sizes",
        "drop_partial": "_drop_partial",
    }
    _NOT_PICKLED = (*FileRecords._NOT_PICKLED, "_npy", "_names", "_is_native")

    _npy: NpyShards | None = None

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
        is_npy = dtype is None and record_bytes is None
        if is_npy and (header_bytes or footer_bytes or hop_bytes or drop_partial):
            raise InvalidArgumentError(
                "give record_bytes or dtype: without them the files are read as .npy files, for which "
                "header_bytes, footer_bytes, hop_bytes and drop_partial have no meaning"
            )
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
            0 if is_npy else arguments.integer("record_bytes", size, lowest=1),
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

    def _pickle_values(self) -> Values:
        npy = None if self._npy is None else (self._npy.header_sizes, self._npy.rows)
        return super()._pickle_values() | {"npy": npy}

    def _unpickle(self, values: Values) -> None:
        self._npy = None if values["npy"] is None else NpyShards(*values["npy"])
        super()._unpickle(values)

    def _infer(self) -> None:
        has_size = self._sizes[0] > 0
        if not has_size:
            self._dtype, self._npy = npy_shards(self._open_files())
            self._sizes = (self._dtype.itemsize, 0, 0, 0)

    def _open(self) -> _native.Records:
        dtype = self._dtype
        self._names = None if dtype is None else dtype.names
        self._is_native = True
        if dtype is None:
            return self._decoder_of(None)
        bounds = []
        forms = []
        for name, (field, offset) in zip(self._names or ["record"], _fields(dtype), strict=True):
            bounds.append((offset, offset + field.itemsize))
            forms.append(Form(name, *_form(field)))
        self._is_native = all(form.element == form.element.newbyteorder("=") for form in forms)
        return self._open_fields(bounds, forms)

    def _decoder_of(self, features: dict[str, Feature] | None, optional: bool = False) -> _native.Records:
        record_bytes = self._sizes[0]
        return self._open_fields([(0, record_bytes)], [Form("record", np.dtype(np.uint8), (record_bytes,))])

    def _open_fields(self, bounds: list[tuple[int, int]], forms: list[Form]) -> _native.Records:
        record_bytes, header_bytes, footer_bytes, hop_bytes = self._sizes
        return _native.Records.fixed(
            self._open_files(),
            record=record_bytes,
            headers=self._npy.header_sizes if self._npy else [header_bytes] * len(self._files),
            stated_counts=self._npy.rows if self._npy else None,
            footer=footer_bytes,
            hop=hop_bytes,
            drop_partial=self._drop_partial,
            fields=bounds,
            forms=forms,
            content=(bounds, forms),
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
    """The element dtype and the shape of a dtype, through any nesting of subarrays."""
    if dtype.subdtype is None:
        return dtype, ()
    element, inner = _form(dtype.base)
    return element, (*dtype.shape, *inner)


class TFRecords(FileRecords):
    """Reads TFRecord files, in order or by index.

    `paths` is a file, a glob, a folder, `name@16` for sixteen shards, or a list of those.

    Without `features`, a record is `bytes` and a batch is a list. With a dict of `Feature`s, a record is a
    dict and a batch is a dict of arrays. "infer" takes the features from a sample of the records.

    Iteration needs no index. `len` and indexing scan the files once to build one, and `index_dir` keeps it
    for later runs. `compression` is "auto", None, "gzip", "zlib" or "snappy". `cache_dir` keeps an
    uncompressed local copy of each remote or compressed file. `verify` and `mmap` are as in `open`.
    """

    _PICKLE_KIND = "TFRecords"
    _PICKLED: ClassVar = {**FileRecords._PICKLED, "features": "_features", "verify": "_verify"}
    _NOT_PICKLED = (*FileRecords._NOT_PICKLED, "_is_inferred", "_constraints", "_scalars")

    # Set only by `TFDS`, from the data set's description. They are not pickled here: `TFDS` sets them again.
    _constraints: list[Constraint] | None = None

    def __init__(
        self,
        paths: Paths,
        features: Mapping[str, Feature] | Literal["infer"] | None = None,
        *,
        compression: str | None = "auto",
        verify: bool = True,
        index_dir: Path | None = None,
        mmap: bool = True,
        cache_dir: Path | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._is_inferred = is_infer(features)
        self._features = None if features is None or self._is_inferred else checked_features(features)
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

    def _infer(self) -> None:
        if self._is_inferred:
            examples, surveyed = self._open_files().sample(self._verify)
            self._scalars = scalar_names(surveyed)
            try:
                self._features = inferred_features(surveyed, examples)
            except InvalidArgumentError as error:
                # The survey does not say which of several files is the cause.
                if len(self._files) > 1:
                    raise
                _, label, _ = self._files[0]
                raise error._at(label) from None

    def _open(self) -> _native.Records:
        return _native.Records.tfrecord(
            self._open_files(),
            verify=self._verify,
            features=None if self._features is None else list(self._features.items()),
            constraints=self._constraints,
            content=self._features,
        )

    def _decoder_of(self, features: dict[str, Feature] | None, optional: bool = False) -> _native.Records:
        return _native.Records.tfrecord(
            self._open_files(),
            verify=self._verify,
            features=None if features is None else list(features.items()),
            constraints=None,
            content=features,
            optional=optional,
        )

    def _pickle_values(self) -> Values:
        return super()._pickle_values() | {"scalars": self._scalars}

    def _unpickle(self, values: Values) -> None:
        self._scalars = values.get("scalars")
        super()._unpickle(values)

    def _batch(self, columns: list[Any]) -> Any:
        if self._features is None:
            return columns
        return named_columns(self._features, columns)

    def _of_one_file(self, number: int) -> "TFRecords":
        """A reader of one of the files, with the same options and the same version of that file."""
        single = TFRecords.__new__(TFRecords)
        vars(single).update(vars(self), _files=[self._files[number]])
        single._reopen(None)
        return single

    def _with_features(self, features: dict[str, Feature], constraints: list[Constraint]) -> "TFRecords":
        """A reader of the same files, with the same index, that reads other features."""
        other = TFRecords.__new__(TFRecords)
        vars(other).update(vars(self), _features=features, _constraints=constraints, _scalars=None)
        other._reopen(self._records.export_index())
        return other

    @property
    def features(self) -> dict[str, Feature] | None:
        """What is read of each Example, or None if records are read as `bytes`."""
        return None if self._features is None else dict(self._features)

    def salvage(self) -> Iterator[Any]:
        """Iterates over the valid records and skips damage, with a `RuntimeWarning` for each loss."""
        return self._stream(salvage=True)
