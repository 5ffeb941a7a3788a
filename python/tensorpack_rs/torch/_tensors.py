"""Moves tensors between torch and files, through NumPy arrays that share their memory."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._common import arguments, dtypes
from .._common.arguments import Path, Paths
from .._common.dtypes import Array
from .._common.errors import InvalidArgumentError, UnimplementedError
from .._tensors import reader, writer

# torch's sub-byte types hold no values yet, and its quantized ones need a scale.
_SHARED = dtypes.NUMBERS - dtypes.SMALL_INTEGERS - dtypes.QUANTIZED.keys()
_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in _SHARED if hasattr(torch, name)}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
# bfloat16 and float8 cross over as integers of their size.
_CARRIERS = {1: torch.uint8, 2: torch.int16}
_MOST_SHOWN = 5


def torch_dtype(name: str) -> torch.dtype | None:
    return _DTYPES.get(dtypes.QUANTIZED.get(name, name))


def to_array(name: str, tensor: torch.Tensor) -> Array:
    """Shares the memory of a CPU tensor, whatever its strides."""
    dtype = _NAMES.get(tensor.dtype)
    if dtype is None:
        raise InvalidArgumentError(f"tensor {name!r}: no file holds dtype {tensor.dtype}")
    try:
        plain = tensor.detach().resolve_conj().resolve_neg().cpu()
        if dtype in dtypes.SMALL_FLOATS:
            carrier = plain.view(_CARRIERS[tensor.dtype.itemsize])
            return carrier.numpy().view(dtypes.numpy_dtype(dtype))
        return plain.numpy()
    except (TypeError, RuntimeError) as error:
        message = f"tensor {name!r} has no dense values of its own: {error}"
        if hasattr(tensor, "device_mesh"):
            message += "; save a DTensor with StorageWriter"
        raise InvalidArgumentError(message) from None


def from_array(array: Array) -> torch.Tensor:
    """Takes over a writable array."""
    name = dtypes.name_of(array.dtype)
    if name in dtypes.SMALL_FLOATS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_DTYPES[name])
    return torch.from_numpy(array)


def load(
    path: Paths, names: Iterable[str] | None = None, *, device: torch.device | str | int = "cpu"
) -> dict[str, torch.Tensor]:
    """Reads tensors from any file that `tensorpack_rs.open` reads. Each is safe to modify.

    Without `names`, tensors that torch has no dtype for, such as strings, are left out with a warning.
    """
    with reader.open(path) as file:
        source = file._reader
        requested = arguments.names(file if names is None else names)
        listed = [file._key(name) for name in requested]
        foreign = {}
        for name in listed:
            dtype, _ = source.describe(name)
            if torch_dtype(dtype) is None:
                foreign[name] = dtype
        if foreign:
            shown = [f"{name!r} ({dtype})" for name, dtype in foreign.items()]
            if len(shown) > _MOST_SHOWN:
                shown = [*shown[:_MOST_SHOWN], "..."]
            message = f"{source.path}: torch has no dtype for {', '.join(shown)}"
            if names is not None:
                raise UnimplementedError(message)
            warnings.warn(f"{message}: left out", RuntimeWarning, stacklevel=2)
        wanted = [name for name in listed if name not in foreign]
        if torch.device(device).type == "cpu":
            return {name: from_array(array) for name, array in source.load(wanted).items()}
        return {name: from_array(file.read(name)).to(device) for name in wanted}


def save(
    path: Path,
    state_dict: Mapping[str, Any],
    *,
    format: str | None = None,
    durable: bool = True,
    tf_exact: bool = False,
) -> None:
    """Like `tensorpack_rs.save`, for a flat dict of tensors. Tied tensors are each saved in full."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            raise InvalidArgumentError(f"{name!r} is a nested dict: save nested state with StorageWriter")
        return to_array(name, value) if isinstance(value, torch.Tensor) else value

    state_dict = arguments.mapping("state_dict", state_dict)
    if all(getattr(value, "is_cpu", True) for value in state_dict.values()):
        arrays = {name: plain(name, value) for name, value in state_dict.items()}
        writer.save(path, arrays, format=format, durable=durable, tf_exact=tf_exact)
        return
    # One tensor at a time comes over from its device.
    with writer.Writer(path, format=format, durable=durable, tf_exact=tf_exact) as file:
        for name, value in state_dict.items():
            file.add(name, plain(name, value))
