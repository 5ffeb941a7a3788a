"""`tensorpack-rs inspect`."""

import argparse
import math
import os
import sys
from difflib import get_close_matches
from typing import Any

import numpy as np

from .._common import dtypes
from .._common.errors import DataLossError, InvalidArgumentError, UnimplementedError
from .._convert import training
from .._convert.opening import open_source
from .._convert.source import Source
from . import output, statistics
from .output import counted, say

SUMMARY = "list a file's tensors"
EXAMPLES = """\
  tensorpack-rs inspect training_folder/
  tensorpack-rs inspect model.ckpt '*/kernel' --stats
  tensorpack-rs inspect model.ckpt global_step --values"""

_MOST_FILES = 8


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument(
        "globs", metavar="GLOB", nargs="*", default=[], help="show only the names that match one"
    )
    parser.add_argument(
        "--stats", action="store_true", help="add min, max, mean, NaN and Inf counts and a histogram"
    )
    parser.add_argument(
        "--values", action="store_true", help="print the values, shortened unless with --json"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    source = open_source(arguments.path)
    # What can be shown is, and then the first damage is reported.
    damage: list[DataLossError] = []
    known, variables = source.names(complete=False), {}
    try:
        source.names()
        variables = {key: name for key, name, _ in training.variables(source, known)}
    except DataLossError as error:
        damage.append(error)

    def is_wanted(name: str) -> bool:
        return any(training.matches(glob, name, variables.get(name)) for glob in arguments.globs or ["*"])

    tensors = [_describe(source, name, variables.get(name)) for name in known if is_wanted(name)]
    if arguments.globs and not tensors and not damage:
        near = [name for name in known if arguments.globs[0] in name][:1] or get_close_matches(
            arguments.globs[0], known, 1
        )
        hint = f"; a glob matches a whole name, such as {near[0]!r}" if near else ""
        raise InvalidArgumentError(f"no name matches {' or '.join(map(repr, arguments.globs))}{hint}")
    elements = sum(math.prod(tensor["shape"]) for tensor in tensors)
    with output.progress("reading", elements if arguments.stats else 0) as advance:
        for tensor in tensors:
            name, count = tensor["name"], math.prod(tensor["shape"])
            try:
                source.locate(name)
                if arguments.stats and tensor["dtype"] in dtypes.NUMBERS:
                    tensor["stats"] = statistics.summarize(source, name, count, advance)
                if arguments.values:
                    tensor["values"] = _values(source, name, arguments.json)
            except UnimplementedError:
                pass
            except DataLossError as error:
                damage.append(error)

    totals = {
        "tensors": len(tensors),
        "elements": elements,
        "nbytes": sum(tensor["nbytes"] for tensor in tensors),
    }
    if arguments.json:
        files = {"format": source.format, "path": source.path, "files": source.files}
        output.print_json({**files, "tensors": tensors, "totals": totals})
    else:
        _show(source, tensors, totals, arguments.stats)
    return output.conclude(damage)


def _describe(source: Source, name: str, variable: str | None) -> dict[str, Any]:
    dtype, shape = source.describe(name)
    tensor = {
        "name": name,
        "dtype": dtype,
        "shape": shape,
        "nbytes": source.nbytes(name),
        "slices": source.slices(name),
    }
    return tensor | {"variable": variable} if variable else tensor


def _values(source: Source, name: str, is_json: bool) -> Any:
    array = source.read(name)
    if is_json:
        return (array if array.dtype.kind in "Ob" else dtypes.widened(array)).tolist()
    formatter: Any = {"object": lambda text: f"{text[:200]!r}{'...' * (len(text) > 200)}"}
    return np.array2string(array, formatter=formatter)


def _show(source: Source, tensors: list[dict[str, Any]], totals: dict[str, int], has_stats: bool) -> None:
    files = [os.path.basename(file) for file in source.files]
    say(f"format: {source.format}")
    more = f" and {len(files) - _MOST_FILES} more" * (len(files) > _MOST_FILES)
    say(f"files:  {', '.join(files[:_MOST_FILES])}{more}")
    say()
    has_variables = any("variable" in tensor for tensor in tensors)
    numbers = ["min", "max", "mean", "nan", "inf"] * has_stats
    rows = []
    for tensor in tensors:
        row = [
            tensor["name"],
            *[tensor.get("variable", "")] * has_variables,
            tensor["dtype"],
            str(tensor["shape"]),
        ]
        row += [output.size(tensor["nbytes"]), str(len(tensor["slices"]))]
        stats = tensor.get("stats", {})
        row += [output.number(stats.get(key)) for key in numbers]
        rows.append(
            row + [statistics.sparkline(stats.get("histogram", []), sys.stdout.encoding or "")] * has_stats
        )
    headings = ["name", *["variable"] * has_variables, "dtype", "shape", "size", "slices", *numbers]
    output.table(headings + ["histogram"] * has_stats, rows, right=["size", "slices", *numbers])
    say()
    counts = f"{counted(totals['tensors'], 'tensor')}, {counted(totals['elements'], 'element')}"
    say(f"{counts}, {output.size(totals['nbytes'])}")
    for tensor in tensors:
        if "values" in tensor:
            for line in ("", f"{tensor['name']} =", *tensor["values"].split("\n")):
                say(line)
