"""`tensorpack-rs verify`."""

import argparse
import contextlib
import glob
import os
import re
from typing import Any

from .._common.errors import DataLossError, Error, FormatError
from .._convert.opening import open_source
from .._convert.source import Source
from .._records.readers import TFRecords
from . import output
from .output import counted, say

SUMMARY = "check every checksum, shard and slice of a tensor or TFRecord file"
EXAMPLES = """\
  tensorpack-rs verify training_folder/
  tensorpack-rs verify 'train-*.tfrecord' --json"""

# What usually leads to each cause of an error.
_EXPLANATIONS = {
    "LfsPointer": "the repository was cloned without Git LFS",
    "ErrorPage": "the download saved an error page",
    "Empty": "a download or a save that never got going",
    "Gzipped": "the files were compressed one by one",
    "MissingFile": "a file was not copied, or was renamed",
    "CutShort": "a cut download or copy",
    "TwoSaves": "files of two saves were mixed",
    "NotSaved": "a shard is missing, or a slice was never written",
    "StaleStateFile": "the checkpoint was removed, or was not copied",
}
# Such a file is of another format, but lies where the data should.
_STAND_INS = ("LfsPointer", "ErrorPage", "Empty")
_CHANGED = "bytes were changed on the disk or on their way"
_MIXED = "the index is from another save than the data"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a tensor file, or TFRecord files")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        verdict = _verify(arguments.path)
    except (DataLossError, FormatError) as error:
        if isinstance(error, FormatError) and error._cause not in _STAND_INS:
            raise
        verdict = {"format": None, "checksums": None, "problems": [_problem(None, error)]}
    problems = verdict["problems"]
    if arguments.json:
        output.print_json({"path": arguments.path, "ok": not problems, **verdict})
    else:
        _show(arguments.path, verdict)
    return output.DAMAGED if problems else output.SUCCESS


def _verify(path: str) -> dict[str, Any]:
    try:
        source = open_source(path)
    except (FormatError, FileNotFoundError) as refusal:
        cause = refusal._cause if isinstance(refusal, Error) else None
        # Only finding a sound record tells a TFRecord file with a damaged start from any other file.
        with (
            contextlib.suppress(FormatError, FileNotFoundError, IsADirectoryError),
            output.progress("verifying", 0),
        ):
            records = TFRecords(os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path)
            count, damage, _, _ = records._records.survey(False)
            # An empty TFRecord file is valid, and only its name tells it from a lost tensor file.
            is_empty = cause == "Empty" and re.search("tfr|record", os.path.basename(path))
            if count or is_empty or cause == "HoldsRecords":
                problems = [_problem(None, error) for error in damage]
                empty = [label for _, label, stamp in records._files if stamp and not stamp[0]]
                facts = {"records": count, "empty_files": empty}
                return {"format": "tfrecord", "checksums": True, **facts, "problems": problems}
        raise
    return _verify_tensors(source)


def _verify_tensors(source: Source) -> dict[str, Any]:
    names = source.names(complete=False)
    sizes = [source.nbytes(name) for name in names]
    with output.progress("verifying", sum(sizes)) as advance:
        # This loop only moves the bar: checksums that pass here are not computed again below.
        for name, size in zip(names, sizes, strict=True):
            with contextlib.suppress(Error):
                source.verify(name)
            advance(size)
        found = source.check()
    # Chance damage hits a few tensors. The data of another step differs in most of them.
    mismatched = {name for name, error in found if error._cause == "ChecksumMismatch"}
    mismatch = _CHANGED
    if source.format == "checkpoint-v2":
        is_widespread = len(mismatched) > 1 and 2 * len(mismatched) >= sum(size > 0 for size in sizes)
        mismatch = _MIXED if is_widespread else f"{_CHANGED}, or {_MIXED}"
    problems = [_problem(name, error, mismatch) for name, error in found]
    return {
        "format": source.format,
        "checksums": source.has_checksums(),
        "tensors": len(names),
        "problems": problems,
    }


def _problem(tensor: str | None, error: Error, otherwise: str = _CHANGED) -> dict[str, Any]:
    cause = _EXPLANATIONS.get(error._cause or "", otherwise)
    return {"tensor": tensor, "message": str(error), "cause": cause}


def _show(path: str, verdict: dict[str, Any]) -> None:
    problems = verdict["problems"]
    by_cause: dict[str, list[str]] = {}
    for problem in problems:
        by_cause.setdefault(problem["cause"], []).append(problem["message"])
    for cause, messages in by_cause.items():
        for message in messages:
            say(message)
        say(f"  likely cause: {cause}")
    facts = [verdict["format"]] if verdict["format"] else []
    facts += [counted(verdict["tensors"], "tensor")] if "tensors" in verdict else []
    facts += (
        [counted(verdict["records"], "sound record" if problems else "record")]
        if "records" in verdict
        else []
    )
    state = f"DAMAGED, {counted(len(problems), 'problem')}" if problems else "OK"
    say(f"{path}: {state}" + f" ({', '.join(facts)})" * bool(facts))
    for file in verdict.get("empty_files", ()):
        say(f"note: {file} is empty, which is valid but may be a lost download")
    if verdict["checksums"] is False:
        say("This file has no checksums: its structure was checked, but a changed value would go unnoticed.")
