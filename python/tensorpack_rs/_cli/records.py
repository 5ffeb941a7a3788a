"""`tensorpack-rs records`."""

import argparse
import collections
import itertools
import json
import warnings
from typing import Any

import numpy as np

from .. import _native
from .._common import arguments
from .._common.errors import FormatError
from .._common.progress import progress, progress_of
from .._records.features import Feature
from .._records.inference import shape_of
from .._records.ragged import Ragged
from .._records.readers import TFRecords
from . import output
from .output import counted, say

SUMMARY = "count TFRecords, and show their features and the first of them"
EXAMPLES = """\
  tensorpack-rs records train.tfrecord --head 1
  tensorpack-rs records "train-*.tfrecord" --index-dir indexes/"""

_SHOWN_VALUES = 8


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="files, globs, folders or name@N")
    parser.add_argument(
        "--head", metavar="N", type=int, default=3, help="how many records to show (default 3)"
    )
    parser.add_argument(
        "--index-dir",
        metavar="DIR",
        help="also build the index that TFRecords(index_dir=DIR) uses, "
        "and for robot episodes the outlines that TFDS.steps uses",
    )
    parser.add_argument("--count", action="store_true", help="only count the records, from their headers")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    head = arguments.integer("--head", options.head)
    raw = TFRecords(options.paths, index_dir=options.index_dir)
    if options.count:
        return _count(raw, is_json=options.json)
    with progress("reading", 1000) as advance:
        counts, damage, others, surveyed = raw._records.survey(True, advance)
        count = sum(counts)
        if options.index_dir is not None and not damage:
            len(raw)
    foreign = [error for error in damage if isinstance(error, FormatError)]
    if foreign or (damage and not count):
        raise (foreign or damage)[0]
    features: list[dict[str, Any]] = [
        {"name": name, "sequence": sequence, "kinds": kinds, "records": records, "lengths": lengths or (0, 0)}
        for name, sequence, kinds, records, lengths in surveyed
    ]
    if options.index_dir is not None and not damage and not others and _are_episodes(features):
        counter = _native.Counter()
        with progress_of("outlining episodes", count, counter.value):
            _native.store_outlines(raw._open_files(), counter)
    specs = _specs(features, count - others)
    code = "".join(f"    {_literal(name)}: tp.{spec!r},\n" for name, spec in specs.items())
    reader = raw
    if specs and not others:
        reader = TFRecords([path for path, _, _ in raw._files], specs)
    with warnings.catch_warnings(action="ignore"):
        first = list(itertools.islice(reader.salvage(), min(head, count)))

    summary = {
        "count": count,
        "files": [label for _, label, _ in raw._files],
        "not_examples": others,
        "features": features,
        "code": f"features = {{\n{code}}}" if specs else None,
    }
    if options.json:
        output.print_json(summary | {"head": _to_lists(first), "problems": [str(error) for error in damage]})
    else:
        _show(summary, first)
    return output.report_damage(damage)


def _are_episodes(features: list[dict[str, Any]]) -> bool:
    """Whether these are the features of RLDS episodes."""
    has_steps = any(feature["name"].startswith("steps/") for feature in features)
    return has_steps and not any(feature["sequence"] for feature in features)


def _count(raw: TFRecords, *, is_json: bool) -> int:
    with progress("counting", 0):
        count = len(raw)
    if is_json:
        output.print_json({"count": count, "files": [label for _, label, _ in raw._files]})
    else:
        say(f"{counted(count, 'record')} in {counted(len(raw._files), 'file')}")
    return output.SUCCESS


def _specs(features: list[dict[str, Any]], examples: int) -> dict[str, Feature]:
    """A `Feature` for each feature that can be read from every record. That needs exactly one kind."""
    uses = collections.Counter(feature["name"] for feature in features)
    specs = {}
    for feature in features:
        # The name is a plain feature in some records and a feature list in others.
        is_ambiguous = uses[feature["name"]] > 1 and feature["records"] < examples
        if len(feature["kinds"]) == 1 and not is_ambiguous:
            shape = shape_of(feature["lengths"], is_everywhere=feature["records"] == examples)
            specs[feature["name"]] = Feature(feature["kinds"][0], shape, sequence=feature["sequence"])
    return specs


def _literal(name: str) -> str:
    """The name as a Python string literal."""
    return json.dumps(name, ensure_ascii=False) if name.isprintable() else ascii(name)


def _to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_lists(item) for name, item in value.items()}
    if isinstance(value, list | Ragged):
        return [_to_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _short(value: Any) -> str:
    if isinstance(value, list):
        more = f", ... {len(value):,} in all" if len(value) > _SHOWN_VALUES else ""
        return f"[{', '.join(map(_short, value[:_SHOWN_VALUES]))}{more}]"
    if isinstance(value, bytes):
        return output.short_bytes(value)
    return output.number(value)


def _show(summary: dict[str, Any], first: list[Any]) -> None:
    others = f", of which {summary['not_examples']:,} are no Example" if summary["not_examples"] else ""
    say(f"{counted(summary['count'], 'record')} in {counted(len(summary['files']), 'file')}{others}")
    rows = []
    for feature in summary["features"]:
        fewest, most = feature["lengths"]
        length = f"{fewest} to {most}" if most > fewest else str(fewest)
        if feature["sequence"]:
            length += " a step"
        rows.append(
            [feature["name"], " or ".join(feature["kinds"]) or "unset", length, f"{feature['records']:,}"]
        )
    if rows:
        say()
        output.table(["feature", "kind", "length", "records"], rows, right=["length", "records"])
    for name, uses in collections.Counter(feature["name"] for feature in summary["features"]).items():
        if uses > 1:
            say(f"note: {name} is both a plain feature and a feature list; a reader takes one at most")
    for feature in summary["features"]:
        if len(feature["kinds"]) > 1:
            kinds = " and ".join(feature["kinds"])
            say(f"note: {feature['name']} holds {kinds} in different records, so it is left out below")
    if summary["code"]:
        print(f"\n{summary['code']}")
    for number, record in enumerate(_to_lists(first)):
        say()
        say(f"record {number}:")
        fields = record if isinstance(record, dict) else {"bytes": record}
        for name, value in fields.items():
            say(f"  {name}: {_short(value)}")
