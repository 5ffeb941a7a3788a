"""One conversion, in the order of its methods. All that can be refused is, before a byte is written."""

import errno
import glob
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _native
from .._common import arguments, values
from .._common import dtypes as _dtypes
from .._common.arguments import Path, Paths
from .._common.dtypes import Array
from .._common.errors import DataLossError, InvalidArgumentError, UnimplementedError
from .._tensors import writer
from .._tensors.items import Item
from . import npz, training
from .cast import Cast
from .opening import open_source
from .report import Report

FORMATS = ("checkpoint-v2", "checkpoint-v1", "package", "safetensors", "npz")
_PACKED_FROM_BYTES = 10000


class Conversion:
    def __init__(
        self,
        src: Paths,
        dst: Path,
        *,
        format: str | None,
        shards: int | None,
        force: bool,
        skip_damaged: bool,
    ) -> None:
        self._dst = arguments.path(dst)
        is_npz = format is None and self._dst.lower().endswith(".npz")
        self._format = "npz" if is_npz else writer.format_for(self._dst, format)
        if self._format not in FORMATS:
            raise InvalidArgumentError(
                f"cannot write format {format!r}: the choices are {', '.join(FORMATS)}"
            )
        self._shards = None if shards is None else writer.shard_count(shards)
        if shards is not None and not self._format.startswith("checkpoint"):
            raise InvalidArgumentError(f"only checkpoints have shards, and this is a {self._format}")
        self._source = open_source(src)
        _require_free(self._dst, force)
        self._skip_damaged = skip_damaged
        self._all = self._source.names(complete=not skip_damaged)
        self._variables: dict[str, str] = {}
        self._items: list[Item] = []
        self._is_cast = False
        self.report = Report(self._format, {}, [], [], [])
        self.elements = 0
        self.on_progress: Callable[[int], object] = lambda _: None

    def choose(self, include: Any, exclude: Any, drop_optimizer: bool) -> None:
        names, report = self._all, self.report
        graph = []
        try:
            graph = training.variables(self._source, names)
        except DataLossError:
            if drop_optimizer and not self._skip_damaged:
                raise
        self._variables = {key: variable for key, variable, _ in graph}
        if drop_optimizer:
            state = training.optimizer_state(self._source, names, graph)
            report.dropped.extend(sorted(state))
            names = [name for name in names if name not in state]
        if include := arguments.names(include or ()):
            wanted = self._matching(include)
            names = [name for name in names if name in wanted]
        unwanted = self._matching(arguments.names(exclude or ()))
        names = [name for name in names if name not in unwanted]
        if weights := [
            key for key, _, is_state in graph if key in unwanted and not is_state and "optimizer/" in key
        ]:
            report.notices.append(
                f"{len(weights)} excluded keys, such as {weights[0]}, are the model's own weights"
            )
        if self._all and not names:
            raise InvalidArgumentError(
                f"{self._source.path}: the options leave none of its {len(self._all)} tensors"
            )
        if drop_optimizer and not report.dropped:
            report.notices.append("found no optimizer state")
        if drop_optimizer and (powers := [name for name in names if training.is_adam_power(name)]):
            report.notices.append(
                f"kept {', '.join(powers)}, which are no slots: exclude '*beta?_power*' drops them"
            )
        if self._skip_damaged:
            names = self._survivors(names)
        report.written.update((name, name) for name in names)

    def _matching(self, patterns: list[str]) -> set[str]:
        matched: set[str] = set()
        for pattern in map(arguments.name, patterns):
            found = [name for name in self._all if training.matches(pattern, name, self._variables.get(name))]
            if not found:
                self.report.notices.append(f"no name matches {pattern!r}")
            matched.update(found)
        return matched

    def _survivors(self, names: list[str]) -> list[str]:
        problems, chosen = self._source.check(), set(names)
        self.report.skipped.extend(error for name, error in problems if name is None or name in chosen)
        listed, survivors = {name for name, _ in problems}, []
        for name in names:
            # Tensors that share a damaged block or shard are not each among the problems.
            try:
                if name not in listed:
                    self._source.verify(name)
                    survivors.append(name)
            except (DataLossError, UnimplementedError) as error:
                self.report.skipped.append(error)
        if self.report.skipped and not survivors:
            raise DataLossError(f"no tensor survives: {self.report.skipped[0]}")
        return survivors

    def name(self, clean_names: bool, rename: Mapping[str, str] | Iterable[tuple[str, str]] | None) -> None:
        written = self.report.written
        names = [name for name in written if not training.is_bookkeeping(name)]
        if clean_names:
            written.update((name, name.removesuffix(training.VALUE_SUFFIX)) for name in names)
        for rule in rename.items() if isinstance(rename, Mapping) else rename or ():
            if not isinstance(rule, list | tuple) or len(rule) != 2:
                raise InvalidArgumentError(
                    f"rename is a list of (regex, replacement) pairs, and {rule!r} is none"
                )
            try:
                renamed = {name: re.subn(rule[0], rule[1], written[name]) for name in names}
            except (re.error, IndexError, OverflowError, RecursionError, TypeError) as error:
                raise InvalidArgumentError(f"cannot rename {rule[0]!r} to {rule[1]!r}: {error}") from None
            if not any(count for _, count in renamed.values()):
                self.report.notices.append(f"no name matches the regex {rule[0]!r}")
            written.update((name, arguments.name(new)) for name, (new, _) in renamed.items())

        has_changed = any(name != new for name, new in written.items())
        if has_changed or not self._format.startswith("checkpoint"):
            left_out = [name for name in written if training.is_bookkeeping(name)]
            for name in left_out:
                del written[name]
            if left_out:
                more = f" and {len(left_out) - 1} more" * (len(left_out) > 1)
                reason = "the keys have changed" if has_changed else f"{self._format} holds no strings"
                self.report.notices.append(f"left out TF 2's bookkeeping ({left_out[0]}{more}): {reason}")
        sources: dict[str, str] = {}
        for name, new in written.items():
            if sources.setdefault(new, name) != name:
                raise InvalidArgumentError(f"{sources[new]!r} and {name!r} would both be named {new!r}")

    def prepare(self, cast: Any) -> None:
        caster = None if cast is None else Cast(cast)
        for name, new in self.report.written.items():
            dtype, shape = self._source.describe(name)
            if dtype not in _dtypes.NAMES:
                raise UnimplementedError(
                    f"{self._source.path}: tensor {name!r} has dtype {dtype}: exclude it"
                )
            own = caster if caster and dtype in _dtypes.FLOATS and dtype != caster.name else None
            self._is_cast |= own is not None
            if dtype == "string":
                item = Item(new, dtype, tuple(shape), None, values.strings(self._source.read(name)))
            else:
                item = Item(new, own.name if own else dtype, tuple(shape), None, self._producer(name, own))
                self.elements += math.prod(shape)
                self._source.locate(name)
            self._admit(item)
        is_whole = not self._is_cast and self._variables.keys() <= self.report.written.keys()
        if training.OBJECT_GRAPH in self.report.written and not is_whole:
            notice = (
                "the object graph is unchanged, so TensorFlow restores only into objects with what is left"
            )
            self.report.notices.append(f"{notice} (no optimizer if that was dropped, and the new dtypes)")
        if self._source.has_graph() and not self._keeps_graph():
            reason = "its tensors were changed" if self._format == "package" else "only a package holds one"
            self.report.notices.append(f"left out the graph: {reason}")
        if self._source.metadata() and self._format != "safetensors":
            self.report.notices.append("left out the safetensors __metadata__, which only safetensors holds")

    def _admit(self, item: Item) -> None:
        try:
            if self._format == "npz":
                npz.check_item(item)
            # A graph keeps the strings that its package could not.
            elif not (item.dtype == "string" and self._keeps_graph()):
                _native.check_item(self._format, item)
        except InvalidArgumentError as error:
            remedy = "cast it, exclude it" if item.dtype in _dtypes.FLOATS else "exclude it"
            raise InvalidArgumentError(f"{self._dst}: {error}; {remedy} or choose another format") from None
        self._items.append(item)

    def _keeps_graph(self) -> bool:
        if self._format != "package" or self._is_cast or not self._source.has_graph():
            return False
        return len(self.report.written) == len(self._all) and all(
            a == b for a, b in self.report.written.items()
        )

    def _producer(self, name: str, caster: Cast | None) -> Callable[[int, int], Array]:
        lock, is_verified = threading.Lock(), False

        def produce(start: int, stop: int) -> Array:
            nonlocal is_verified
            # Or each of the writing threads would checksum the whole tensor for its first run.
            with lock:
                if not is_verified:
                    self._source.verify(name)
                    is_verified = True
            run = self._source.read_flat(name, start, stop)
            self.on_progress(stop - start)
            return caster.apply(name, run) if caster else run

        return produce

    def write(self) -> None:
        if self._keeps_graph() and isinstance(self._source, _native.Reader):
            self._source.pack_graph(self._dst, _PACKED_FROM_BYTES)
        elif self._format == "npz":
            npz.write(self._dst, self._items)
        elif self._shards is not None:
            _native.save_shards(self._dst, self._format, self._items, self._shards)
        else:
            writer.Writer(self._dst, format=self._format)._save(self._items, self._source.metadata())


def _require_free(path: str, force: bool) -> None:
    """A bundle or a set of shards also stands at a path, and a save would replace it."""
    if os.path.isdir(path) or path.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "this names a folder: name a file or a prefix in it", path)
    prefix = re.sub(r"\.index$|\.data-\d+-of-\d+$", "", path)
    taken = [file for file in (path, prefix + ".index") if os.path.exists(file)]
    for kind in ("", ".data", ".part"):
        taken += glob.glob(f"{glob.escape(prefix)}{kind}-[0-9]*-of-[0-9]*")
    if taken and not force:
        raise FileExistsError(errno.EEXIST, "already there, and replacing it needs force", taken[0])
