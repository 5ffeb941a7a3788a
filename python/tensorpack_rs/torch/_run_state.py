"""A run's state, between the objects that hold it and the nested dict that torch saves and fills."""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful

_Path: TypeAlias = tuple[str | int, ...]


def collect(state: Mapping[str, Any]) -> dict[str, Any]:
    """Modules, optimizers and the like give way to their state dicts, at any depth."""
    return {key: _collect(value) for key, value in state.items()}


def _collect(value: Any) -> Any:
    if isinstance(value, Stateful):
        return value.state_dict()
    if not _holds_stateful(value):
        return value
    if isinstance(value, Mapping):
        return collect(value)
    return [_collect(item) for item in value]


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _holds_stateful(value: Any) -> bool:
    return any(isinstance(child, Stateful) or _holds_stateful(child) for _, child in _children(value))


def _holders(holder: Any, collected: Any, path: _Path = ()) -> Iterator["_Held"]:
    """Each object that has a state dict, and each value beside one."""
    for key, value in _children(holder):
        own_path = (*path, str(key) if isinstance(holder, Mapping) else key)
        if not isinstance(value, Stateful) and _holds_stateful(value):
            yield from _holders(value, collected[key], own_path)
        else:
            yield _Held(own_path, holder, key, collected[key])


class _Held(NamedTuple):
    path: _Path
    """As torch stores it."""
    parent: Any
    key: Any
    collected: Any


def snapshot(value: Any) -> Any:
    """A copy in host memory, which further training does not change."""
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) is list:
        return [snapshot(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    tensor = value.detach()
    return tensor.clone() if tensor.device.type == "cpu" else tensor.to("cpu")


class Template:
    """What a load fills, in `values`, and the way back from there into `state`."""

    def __init__(self, state: MutableMapping[str, Any], metadata: Metadata) -> None:
        self._state = state
        self._collected = collect(state)
        for path, parent, key, value in _holders(state, self._collected):
            if isinstance(value, Mapping) and value.keys() >= {"state", "param_groups"}:
                _add_optimizer_state(path, value["state"], _parameters(parent[key]), metadata)
        # torch stores each key as text, and would put what it loads for 0 under a new key "0".
        self.values: dict[str, Any] = _with_text_keys(self._collected)

    def left_out(self, metadata: Metadata) -> list[str]:
        """The stored names that are under one of the state's keys, and have no place to go."""
        names = []
        for name, path in metadata.planner_data.items():
            if path[0] in self.values and not _has_path(self.values, path):
                names.append(name)
        return names

    def hand_back(self) -> None:
        _copy_values(self._collected, self.values)
        for _, parent, key, value in _holders(self._state, self._collected):
            if isinstance(parent[key], Stateful):
                parent[key].load_state_dict(value)
            elif parent[key] is not value:
                parent[key] = value


def _parameters(holder: object) -> list[torch.Tensor]:
    """In the order in which an optimizer's state dict numbers them."""
    if not isinstance(holder, torch.optim.Optimizer):
        return []
    return [parameter for group in holder.param_groups for parameter in group["params"]]


def _add_optimizer_state(
    start: _Path, by_parameter: dict[Any, Any], parameters: list[torch.Tensor], metadata: Metadata
) -> None:
    """An optimizer that has made no step has no moments yet, and torch fills only what is there."""
    for name, path in metadata.planner_data.items():
        if path[:-2] != (*start, "state") or not str(path[-2]).isdecimal():
            continue
        number = int(path[-2])
        own = by_parameter.get(number, {})
        if path[-1] in own:
            continue
        stored = metadata.state_dict_metadata[name]
        if not isinstance(stored, TensorStorageMetadata):
            value = None
        elif number < len(parameters) and parameters[number].shape == stored.size:
            # The moments of a DTensor are spread over the ranks as it is.
            value = torch.zeros_like(parameters[number], dtype=stored.properties.dtype)
        else:
            value = torch.zeros(stored.size, dtype=stored.properties.dtype)
        by_parameter[number] = {**own, path[-1]: value}


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, Mapping) for item in value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    if _is_list_of_dicts(value):
        return [_with_text_keys(item) for item in value]
    return value


def _copy_values(original: Any, loaded: Any) -> Any:
    """Puts the values of `_with_text_keys(original)` back under their own keys."""
    if isinstance(original, MutableMapping):
        for key in original:
            original[key] = _copy_values(original[key], loaded[str(key)])
        return original
    if _is_list_of_dicts(original):
        original[:] = map(_copy_values, original, loaded)
        return original
    return loaded


def _has_path(value: Any, path: _Path) -> bool:
    for key in path:
        is_in_dict = isinstance(value, dict) and key in value
        is_in_list = isinstance(value, list) and isinstance(key, int) and key < len(value)
        if not is_in_dict and not is_in_list:
            return False
        value = value[key]
    return True
