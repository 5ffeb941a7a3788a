"""A Loader's order as a sampler, in the form that torch's DataLoader and the trainers look for."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Protocol

from .. import _native
from .._common.dtypes import Array


class _Loader(Protocol):
    """What a sampler uses of its Loader."""

    _epoch: int
    _rank: int
    _world_size: int
    _progress: Any

    def __len__(self) -> int: ...
    def _schedule(self, start: int) -> _native.Schedule: ...
    def _iterate(
        self, produce: Callable[[_native.Schedule], Generator[Any, None, None]]
    ) -> Iterator[Any]: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self, consumed: int | None = None) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class _Sampler:
    """The index arrays of a Loader's batches. The epoch and the position are the Loader's own."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Array]:
        return self._loader._iterate(_index_arrays)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, and it also applies to an iterator that is made but not yet read."""
        progress = self._loader._progress
        self._loader.set_epoch(epoch)
        # When Lightning resumes, it makes the iterator first and names the epoch afterwards.
        if self._loader._progress is not progress:
            progress.is_outdated = True


class SamplerMethod:
    """Decorates `Loader.sampler`, so that `loader.sampler.set_epoch` exists too.

    That is the only place where Lightning announces an epoch to what it iterates.
    """

    def __init__(self, method: Callable[[Any], _Sampler]) -> None:
        self._method = method

    def __get__(self, loader: Any, owner: type | None = None) -> Callable[[], _Sampler]:
        if loader is None:
            return self._method  # type: ignore[return-value]
        return _BoundSamplerMethod(self._method(loader))


class _BoundSamplerMethod:
    def __init__(self, sampler: _Sampler) -> None:
        self._sampler = sampler

    def __call__(self) -> _Sampler:
        return self._sampler

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)


def _index_arrays(schedule: _native.Schedule) -> Generator[Array, None, None]:
    for step in range(schedule.steps()):
        yield schedule.indices(step)
