"""The values of a state dict that are no tensors, stored so that reading them runs no code.

Each becomes a scalar string tensor: `MARK`, then JSON. Null, booleans, numbers, strings and lists
stand for themselves, and any other value is `{"<tag>": content}`. A value of a class that has no tag
is stored whole as `{"pickle": base64}`. Files keep these tags for ever.
"""

import base64
import collections
import io
import json
import pathlib
import warnings
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from .._common import dtypes
from .._common.errors import DataLossError, InvalidArgumentError, UnimplementedError
from . import _tensors

MARK = b"tensorpack value 1\n"

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}
_BINARY: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray, "buffer": io.BytesIO}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _BINARY).items()}


class _UntaggedError(Exception):
    pass


def encode(name: str, serialized: io.BytesIO) -> bytes:
    """`serialized` is what a planner of this very process has just made of the value."""
    content = serialized.getvalue()
    try:
        if not content.startswith(b"PK"):
            raise _UntaggedError
        tree = _tree(torch.load(io.BytesIO(content), weights_only=False))
    except (_UntaggedError, InvalidArgumentError, RecursionError):
        tree = {"pickle": _text(content)}
        warnings.warn(
            f"{name!r} is saved as a pickle: loading it needs allow_pickle=True", RuntimeWarning, stacklevel=2
        )
    return MARK + json.dumps(tree).encode()


def decode(stored: Any, allow_pickle: bool) -> io.BytesIO:
    """What a planner expects, from a string tensor's `bytes` or nested lists of them."""
    try:
        if isinstance(stored, bytes) and stored.startswith(MARK):
            tree = json.loads(stored.removeprefix(MARK))
            if isinstance(tree, dict) and "pickle" in tree:
                if allow_pickle:
                    return io.BytesIO(base64.b64decode(tree["pickle"]))
                raise UnimplementedError(
                    "it is a pickle, which could run code: if you trust the file, pass allow_pickle=True"
                )
            stored = _value(tree)
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
        if isinstance(error, UnimplementedError):
            raise
        raise DataLossError(f"the stored value is malformed: {error}") from None
    serialized = io.BytesIO()
    torch.save(stored, serialized)
    serialized.seek(0)
    return serialized


def _text(content: bytes | bytearray) -> str:
    return base64.b64encode(content).decode()


def _tree(value: Any) -> Any:
    kind = type(value)
    tag = _TAGS.get(kind, "")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is TorchVersion:
        return str(value)
    if kind is list:
        return [_tree(item) for item in value]
    if tag in _SEQUENCES:
        return {tag: [_tree(item) for item in value]}
    if tag in _MAPPINGS:
        return {tag: [[_tree(key), _tree(item)] for key, item in value.items()]}
    if tag in _BINARY:
        return {tag: _text(value.getvalue() if tag == "buffer" else value)}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value).removeprefix("torch.")}
    if kind is torch.Tensor:
        return {"tensor": _array_tree(_tensors.to_array("", value))}
    if kind is np.ndarray:
        return {"array": _array_tree(value)}
    if isinstance(value, np.generic):
        return {"scalar": _array_tree(np.asarray(value))}
    raise _UntaggedError


def _array_tree(array: dtypes.Array) -> list[Any]:
    name = dtypes.name_of(array.dtype)
    if name == "string" or array.dtype != dtypes.numpy_dtype(name):
        raise _UntaggedError
    return [name, array.shape, _text(array.tobytes())]


def _value(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_value(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    [(tag, content)] = tree.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_value(content))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(_value(content)))
    if tag in _BINARY:
        return _BINARY[tag](base64.b64decode(content))
    if tag == "array":
        return _array(content)
    if tag == "scalar":
        return _array(content)[()]
    if tag == "tensor":
        return _tensors.from_array(_array(content))
    if tag == "dtype":
        by_name = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
        return by_name[f"torch.{content}"]
    if tag == "complex":
        return complex(*content)
    if tag == "range":
        return range(*content)
    if tag == "path":
        return pathlib.Path(content)
    # An unknown tag raises KeyError here, which `decode` reports as a malformed value.
    return torch.device(tree["device"])


def _array(tree: list[Any]) -> dtypes.Array:
    name, shape, text = tree
    content = bytearray(base64.b64decode(text))
    return np.frombuffer(content, dtypes.parse(name)).reshape(shape)
