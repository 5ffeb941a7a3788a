from collections.abc import Sequence
from typing import Any, Self, TypeAlias, final

from .._common.dtypes import Array
from .._common.errors import Error
from .._records.feature_values import FeatureValues
from .._records.features import Feature
from .._records.readers import Form
from .files import Location, _Stamp, _Storage

_File: TypeAlias = tuple[str, str, _Stamp]
_Surveyed: TypeAlias = tuple[str, bool, list[str], int, tuple[int, int] | None]

@final
class RecordFiles:
    @staticmethod
    def resolve(paths: list[str], takes_folders: bool, storage: _Storage) -> list[_File]: ...
    def __new__(
        cls,
        files: list[_File],
        *,
        compression: str,
        mmap: bool,
        cache_dir: str | None,
        index_dir: str | None,
        storage: _Storage,
    ) -> Self: ...

@final
class Records:
    @staticmethod
    def fixed(
        files: RecordFiles,
        *,
        record: int,
        headers: list[int],
        footer: int,
        hop: int,
        drop_partial: bool,
        fields: list[tuple[int, int]],
        forms: Sequence[Form],
        content: object,
    ) -> Records: ...
    @staticmethod
    def tfrecord(
        files: RecordFiles,
        *,
        verify: bool,
        features: Sequence[tuple[str, Feature]] | None,
        content: object,
    ) -> Records: ...
    @property
    def content(self) -> object: ...
    def select(self, picks: Array) -> Records: ...
    def select_steps(self, first: int, step: int, count: int) -> Records: ...
    def ascends(self) -> bool: ...
    def check_options(self) -> None: ...
    def export_index(self) -> list[bytes] | None: ...
    def adopt_index(self, index: list[bytes]) -> None: ...
    def count(self) -> int: ...
    def counts(self) -> list[int]: ...
    def inflates_repeatedly(self) -> bool: ...
    def key(self, index: int) -> str: ...
    def gather(self, indices: Array) -> list[Any]: ...
    def gather_steps(self, first: int, step: int, count: int) -> list[Any]: ...
    def survey(self, describe: bool) -> tuple[int, list[Error], int, list[_Surveyed]]: ...

@final
class Cursor:
    def __new__(cls, records: Records, salvage: bool) -> Self: ...
    def advance(self) -> tuple[int, list[Any]] | Error | None: ...

@final
class Schedule:
    def __new__(
        cls,
        counts: list[int],
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        epoch: int,
        window: int | None,
        rank: int,
        world_size: int,
        tail: str,
        start: int,
    ) -> Self: ...
    def steps(self) -> int: ...
    def indices(self, step: int) -> Array: ...

@final
class Prefetcher:
    def __new__(cls, records: Records, schedule: Schedule, depth: int) -> Self: ...
    def advance(self) -> list[Any] | None: ...
    def close(self) -> None: ...

@final
class RecordWriter:
    def __new__(cls, target: Location, compression: str, durable: bool) -> Self: ...
    def write(self, record: bytes) -> None: ...
    def write_example(self, features: list[tuple[str, str, FeatureValues]]) -> None: ...
    def finish(self) -> None: ...
    def abort(self) -> None: ...
