"""Finds a data set's folder, `<name>/[<config>/]<version>/`, and reads what its JSON files say."""

import errno
import json
import os
import re
from typing import Any, NamedTuple

from ... import _native
from ..._common import files
from ..._common.errors import FormatError, InvalidArgumentError, UnimplementedError

_INFO = "dataset_info.json"
_FEATURES = "features.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")
# From TFDS's data folder, by way of a name and a config, to a version.
_MAX_DEPTH = 3


class Shard(NamedTuple):
    name: str
    length: int


def find(given: _native.Location) -> _native.Location:
    """The version's folder that is `given` or under it. Of several versions, it is the highest."""
    if given.join(_INFO).is_file():
        return given
    if not given.is_folder():
        if given.is_file():
            raise InvalidArgumentError("TFDS takes a folder, not a file")._at(given.path)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given.path)
    found = _versions_under(given, _MAX_DEPTH)
    if not found:
        raise FormatError(f"there is no {_INFO} here, nor in a version's folder below")._at(given.path)
    if len(found) > 1:
        names = ", ".join(one.path.removeprefix(given.path).lstrip("/") for one in found)
        raise InvalidArgumentError(f"it holds several data sets, so name one: {names}")._at(given.path)
    return found[0]


def _versions_under(folder: _native.Location, depth: int) -> list[_native.Location]:
    names = [name for name, is_folder in folder.entries() if is_folder]
    versions = [name for name in names if _VERSION.fullmatch(name)]
    versions.sort(key=lambda name: [int(part) for part in name.split(".")], reverse=True)
    for version in versions:
        if folder.join(version).join(_INFO).is_file():
            return [folder.join(version)]
    found = []
    if depth > 1:
        for name in names:
            # That one holds TFDS's raw material, which may be millions of files.
            if name != "downloads":
                found += _versions_under(folder.join(name), depth - 1)
    return found


def read_features(folder: _native.Location) -> Any:
    file = folder.join(_FEATURES)
    try:
        return _read_json(file)
    except FileNotFoundError:
        message = 'it is missing: without it, TFRecords(folder, "infer") reads the stored features'
        raise FormatError(message)._at(file.path) from None


def read_splits(folder: _native.Location) -> dict[str, list[Shard]]:
    file = folder.join(_INFO)
    info = _read_json(file)
    try:
        formats = [info.get("fileFormat") or "tfrecord", *info.get("alternativeFileFormats", [])]
        if "tfrecord" not in formats:
            raise UnimplementedError(f"the shards are {formats[0]} files, not TFRecords")._at(file.path)
        return {split["name"]: _shards(info["name"], split) for split in info.get("splits", [])}
    except KeyError as error:
        raise FormatError(f"the field {error} is missing")._at(file.path) from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise FormatError(f"it is malformed: {error}")._at(file.path) from None


def _shards(data_set: str, split: dict[str, Any]) -> list[Shard]:
    # An empty list is left out, but a split that has bytes must say where they are.
    is_empty = not int(split.get("numBytes", 0)) and not int(split.get("numShards", 0))
    lengths = split.get("shardLengths", []) if is_empty else split["shardLengths"]
    shards = []
    for number, length in enumerate(lengths):
        fields = {
            "DATASET": data_set,
            "SPLIT": split["name"],
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": f"{number:05}",
            "NUM_SHARDS": f"{len(lengths):05}",
            "SHARD_X_OF_Y": f"{number:05}-of-{len(lengths):05}",
        }
        name = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
        for field, text in fields.items():
            name = name.replace(f"{{{field}}}", text)
        if ".." in re.split(r"[/\\]", name):
            raise ValueError(f"the shard {name!r} is outside the folder")
        if not 0 <= int(length) < 2**48:
            raise ValueError(f"a shard cannot have {length} records")
        shards.append(Shard(name, int(length)))
    return shards


def _read_json(file: _native.Location) -> Any:
    content = files.read_bytes(file)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not JSON: {error}")._at(file.path) from None
