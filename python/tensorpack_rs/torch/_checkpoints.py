"""A run's checkpoints: saving a step, keeping the last few, and restoring one."""

import logging
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# The public `save` and `load` add only what `_run_state` does, and a warning for a single process.
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict

from .._common import arguments
from .._common.arguments import Path, StorageOptions
from .._common.errors import InvalidArgumentError, NotFoundError, warn
from . import _run_state, _tensors
from ._ranks import Ranks, plain_errors
from ._run_folder import RunFolder
from ._storage import StorageReader, StorageWriter


class Checkpoints:
    """The checkpoints of one run, in a folder or under a URL, of which the last `keep` stay.

    A state is a dict of tensors, plain values, dicts of those, and objects that have `state_dict`
    and `load_state_dict`. Under torch.distributed, all ranks call `save`, `wait` and `restore`
    together. Only `save` and `wait` change the folder, so another program may restore from it
    meanwhile. `mmap` and `allow_pickle` are those of `StorageReader`.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None = None,
        *,
        mmap: bool = True,
        allow_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._storage = arguments.storage(storage_options)
        self._folder = RunFolder(arguments.location(folder, self._storage))
        self._keep = None if keep is None else arguments.integer("keep", keep, lowest=1)
        self._mmap = mmap
        self._allow_pickle = allow_pickle
        self._known_ranks: Ranks | None = None
        self._pending: Future[None] | None = None
        self._is_tidy = False

    def __repr__(self) -> str:
        return f"<Checkpoints {self._folder.location.path!r}>"

    @property
    def _ranks(self) -> Ranks:
        # The process group may start after this object was made.
        if self._known_ranks is None or self._known_ranks.group is None:
            self._known_ranks = Ranks()
        return self._known_ranks

    @property
    def steps(self) -> list[int]:
        """The steps that are whole now, in ascending order. Any rank may ask by itself."""
        return self._folder.steps()

    def save(self, step: int, state: Mapping[str, Any], wait: bool = True) -> None:
        """Saves a new step, and then deletes those beyond `keep`.

        With `wait=False` it returns once it has copied the state, and the next call to `save`,
        `wait` or `restore` waits for the rest, and raises if that failed.
        """
        step = arguments.integer("step", step)
        values = _run_state.collect(arguments.mapping("state", state))
        self._finish_pending()
        ranks = self._ranks
        self._check_new(step)
        self._sweep(keep=None)
        if wait:
            self._write(ranks, step, values)
            return
        copies = _run_state.snapshot(values)
        thread = ThreadPoolExecutor(1, "tensorpack-checkpoint")
        self._pending = thread.submit(self._write_in_background, ranks, step, copies)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Returns when the last save is whole, and the folder holds nothing of a killed one."""
        self._finish_pending()
        if not self._is_tidy:
            self._sweep(self._keep)
            self._is_tidy = True

    def restore(self, state: MutableMapping[str, Any], step: int | None = None) -> int | None:
        """Fills `state` from `step`, by default the latest, and returns that step, or None if there is none.

        A damaged step is an error: an earlier one is restored only if it is named.
        """
        arguments.mapping("state", state)
        wanted = None if step is None else arguments.integer("step", step)
        self._finish_pending()
        ranks = self._ranks
        found = ranks.on_first(lambda: self._find(wanted))
        if found is None:
            return None
        prefix = self._folder.prefix(found)
        reader = StorageReader(
            f"{prefix.spelling}.index",
            mmap=self._mmap,
            allow_pickle=self._allow_pickle,
            storage_options=self._storage,
        )
        metadata = ranks.on_first(reader.read_metadata)
        template = _run_state.Template(state, metadata)
        with plain_errors():
            _load_state_dict(template.values, reader, ranks.group, no_dist=ranks.group is None)
        template.hand_back()
        left_out = template.left_out(metadata)
        if left_out:
            names = _tensors.first_few(map(repr, left_out))
            warn(f"{prefix.path}: the state has no place for {names}: not restored")
        return found

    def _find(self, step: int | None) -> int | None:
        if step is None:
            return self._folder.latest_step()
        steps = self.steps
        if step not in steps:
            latest = _tensors.first_few(map(str, reversed(steps))) or "none"
            raise NotFoundError(f"there is no step {step}; it has {latest}")._at(self._folder.location.path)
        return step

    def _check_new(self, step: int) -> None:
        path = self._folder.prefix(step).path
        asked = set(self._ranks.on_each(lambda: step))
        if len(asked) > 1:
            raise InvalidArgumentError(f"the ranks save different steps: {sorted(asked)}")
        steps = self._ranks.on_first(self._folder.steps)
        if step in steps:
            raise InvalidArgumentError(f"step {step} is saved already: to replace it, remove {path}.*")
        if steps and step < steps[-1]:
            warn(f"{path}: the folder has the later step {steps[-1]}, which restore() will still choose")

    def _sweep(self, keep: int | None) -> None:
        """Removes what a killed or failed save left."""
        processes = self._ranks.on_each(self._folder.survey_processes)

        def sweep() -> None:
            self._folder.remove_abandoned_files(processes)
            self._folder.tidy(keep)

        self._ranks.on_first(sweep)

    def _write(self, ranks: Ranks, step: int, values: dict[str, Any]) -> None:
        self._is_tidy = False
        writer = StorageWriter(self._folder.prefix(step).spelling, storage_options=self._storage)
        with plain_errors():
            _save_state_dict(values, writer, ranks.group, no_dist=ranks.group is None)
        ranks.on_first(lambda: self._folder.tidy(self._keep, spared=step))
        self._is_tidy = True

    def _write_in_background(self, ranks: Ranks, step: int, values: dict[str, Any]) -> None:
        try:
            self._write(ranks, step, values)
        except Exception as error:
            error.add_note(f"This happened while step {step} was saved in the background.")
            # The program may end without another call that could raise this.
            logging.getLogger("tensorpack_rs").error("the save of step %d failed: %s", step, error)
            raise

    def _finish_pending(self) -> None:
        pending = self._pending
        if pending is None:
            return
        # This waits without raising. After Ctrl-C here, the save is still pending.
        pending.exception()
        self._pending = None
        pending.result()
