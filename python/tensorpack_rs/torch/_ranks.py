"""The few collectives that a run's checkpoints need. Without torch.distributed there is one rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

_Result = TypeVar("_Result")


class Ranks:
    """All ranks, in a group of their own: a save in the background must not mix with training's calls."""

    def __init__(self) -> None:
        self.group: Any = None
        if dist.is_available() and dist.is_initialized():
            self.group = dist.new_group(backend="gloo")

    def on_each(self, work: Callable[[], _Result]) -> list[_Result]:
        """Gives all ranks the results of all. If one fails, all raise its error."""
        if self.group is None:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        outcomes: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(outcomes, outcome, group=self.group)
        for one in (outcome, *outcomes):
            if isinstance(one, Exception):
                raise one
        return outcomes

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Only the first rank works, and all get its result or its error."""
        is_first = self.group is None or dist.get_rank(self.group) == 0
        results: list[Any] = self.on_each(lambda: work() if is_first else None)
        result: _Result = results[0]
        return result


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raises the first rank's error in place of torch's bundle of them, which is no `Exception`."""
    try:
        yield
    except CheckpointException as bundle:
        error, _ = bundle.failures[min(bundle.failures)]
        raise error from bundle
