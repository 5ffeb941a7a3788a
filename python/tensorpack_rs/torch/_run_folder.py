"""The files of a run's checkpoints.

    checkpoint                          TensorFlow's state file, which names the steps that are kept
    tpt-step-100.index                  appears last and goes first, so a step that has one is whole
    tpt-step-100.data-00000-of-00002    a shard a rank
    tpt-step-100.part-00000-of-00002    only until the index is there
    .tensorpack-<process>-*.tmp         a local file while it is being written

No file of any other name is ever deleted. The prefix is unlike those that people choose for their own.
"""

import os
import re
from typing import NamedTuple

from .. import _native
from .._common import files, publishing
from .._common.errors import DataLossError, warn

_STATE_FILE = "checkpoint"
_STEP_FILE = re.compile(r"tpt-step-(0|[1-9][0-9]*)\.(index|(?:data|part)-[0-9]{5}-of-[0-9]{5})")
_LATEST_LINE = re.compile(rb'model_checkpoint_path: "tpt-step-([0-9]{1,19})"')
_TEMPORARY_FILE = re.compile(r"\.tensorpack-([0-9]{1,9})-[0-9A-Za-z]+\.tmp")


class _StepFile(NamedTuple):
    name: str
    step: int
    kind: str
    """One of "index", "data" and "part"."""


class Processes(NamedTuple):
    """What one rank knows of the processes that may be writing temporary files."""

    own: int
    has_open_writers: bool
    running: set[int]
    """Those on its machine that a temporary file is named after."""


class RunFolder:
    def __init__(self, location: _native.Location) -> None:
        self.location = location

    def prefix(self, step: int) -> _native.Location:
        return self.location.join(f"tpt-step-{step}")

    def steps(self) -> list[int]:
        return _whole_steps(self._step_files())

    def latest_step(self) -> int | None:
        """A step that was whole once, and has lost its index, is an error."""
        latest = max(self.steps(), default=None)
        match = _LATEST_LINE.match(self._read_state())
        if not match or (latest is not None and int(match[1]) <= latest):
            return latest
        named = int(match[1])
        has_files = any(name.startswith(f"tpt-step-{named}.") for name in self._names())
        # A save that is under way may have finished since the first listing.
        if has_files and max(self.steps(), default=-1) < named:
            raise DataLossError(
                "the latest step has lost its index: name an earlier step, or remove this one's files"
            )._at(self.prefix(named).path)
        return latest

    def tidy(self, keep: int | None, spared: int | None = None) -> None:
        """Leaves the last `keep` whole steps and the step `spared`. No save may be under way."""
        # The files of a step that has lost its index are not those of a killed save.
        self.latest_step()
        step_files = self._step_files()
        whole = _whole_steps(step_files)
        last = whole if keep is None else whole[-keep:]
        kept = {*last, spared}.intersection(whole)
        if whole:
            self._write_state([step for step in whole if step in kept])
        unwanted = [file for file in step_files if file.step not in kept or file.kind == "part"]
        for file in sorted(unwanted, key=lambda file: file.kind != "index"):
            self.location.join(file.name).delete()

    def survey_processes(self) -> Processes:
        running = {process for process in self._temporary_files().values() if _is_running(process)}
        return Processes(os.getpid(), bool(publishing._open_writers), running)

    def remove_abandoned_files(self, ranks: list[Processes]) -> None:
        """Removes the temporary files that no process on the ranks' machines is still writing."""
        in_use = set()
        for rank in ranks:
            in_use |= rank.running
        # In a container, a rank often has the number of the one that was killed.
        in_use -= {rank.own for rank in ranks}
        in_use |= {rank.own for rank in ranks if rank.has_open_writers}
        for name, process in self._temporary_files().items():
            if process not in in_use and not _is_another_process(process, ranks):
                self.location.join(name).delete()

    def _names(self) -> list[str]:
        return [name for name, is_folder in self.location.entries() if not is_folder]

    def _step_files(self) -> list[_StepFile]:
        found = []
        for name in self._names():
            match = _STEP_FILE.fullmatch(name)
            if match:
                kind, _, _ = match[2].partition("-")
                found.append(_StepFile(name, int(match[1]), kind))
        return found

    def _temporary_files(self) -> dict[str, int]:
        """The process of each."""
        if not self.location.is_local:
            return {}
        matches = map(_TEMPORARY_FILE.fullmatch, self._names())
        return {match[0]: int(match[1]) for match in matches if match}

    def _read_state(self) -> bytes:
        try:
            return files.read_bytes(self.location.join(_STATE_FILE))
        except FileNotFoundError:
            return b""

    def _write_state(self, steps: list[int]) -> None:
        present = self._read_state()
        if present.strip(b"\0") and b"tpt-step-" not in present:
            warn(f"{self.location.join(_STATE_FILE).path} is another program's, and is left as it is")
            return
        lines = [f'model_checkpoint_path: "tpt-step-{steps[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "tpt-step-{step}"\n' for step in steps]
        content = "".join(lines).encode()
        # Publishing also clears the folder's lock, which a killed writer may have left.
        is_locked = self.location.is_local and self.location.join(".tensorpack-lock").is_file()
        if is_locked or content != present:
            with files.Output(self.location.join(_STATE_FILE)) as output:
                output.write(content)


def _whole_steps(step_files: list[_StepFile]) -> list[int]:
    return sorted(file.step for file in step_files if file.kind == "index")


def _is_another_process(process: int, ranks: list[Processes]) -> bool:
    """Catches a writer that has started since the ranks looked."""
    return all(rank.own != process for rank in ranks) and _is_running(process)


def _is_running(process: int) -> bool:
    # Elsewhere, signal 0 is no mere question.
    if os.name != "posix":
        return True
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
