"""What all writers share: their work appears whole at `close()`, or not at all."""

import abc
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from .errors import InvalidArgumentError


class Publisher(abc.ABC):
    def __init__(self, path: str, discard: Callable[[], None]) -> None:
        self._path = path
        self._lock = threading.RLock()
        # This also runs at exit, when a writer that is still alive might never be collected.
        self._discard = weakref.finalize(self, discard)

    @abc.abstractmethod
    def _publish(self) -> None: ...

    def _require_open(self) -> None:
        if not self._discard.alive:
            raise InvalidArgumentError(f"{self._path}: the writer is closed")

    def close(self) -> None:
        """Publishes what was written. After `close` or `abort`, it does nothing."""
        with self._lock:
            try:
                if self._discard.alive:
                    self._publish()
            finally:
                self._discard()

    def abort(self) -> None:
        """Discards what was written, and leaves the path as it was."""
        with self._lock:
            self._discard()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a writer cannot be pickled or copied")
