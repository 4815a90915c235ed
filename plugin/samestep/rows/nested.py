"""Operations on batches and results: tensors and arrays inside dicts, tuples and lists."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from samestep.errors import ConfigError


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with every tensor changed, in containers of the same types."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return _rebuild(value, [map_tensors(item, change) for item in value.values()])
    if isinstance(value, tuple | list):
        return _rebuild(value, [map_tensors(item, change) for item in value])
    return value


def move(value: Any, device: torch.device) -> Any:
    """`value` on a device."""
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def pin(value: Any) -> Any:
    """`value` in pinned memory. A batch class of the user's takes part through a `pin_memory` method, as in torch."""
    if hasattr(value, "pin_memory") and not isinstance(value, torch.Tensor):
        return value.pin_memory()
    return map_tensors(value, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def join(parts: list[Any], like: Any, count: int | None) -> Any:
    """The first `count` entries of the ranks' `parts`, in the form and on the device of `like`."""
    if isinstance(like, Mapping):
        return _rebuild(like, [join([part[name] for part in parts], like[name], count) for name in like])
    if isinstance(like, tuple):
        return _rebuild(like, [join([part[i] for part in parts], item, count) for i, item in enumerate(like)])
    if isinstance(like, list):
        return [item for part in parts for item in part][:count]
    if like is None:
        return None
    if not isinstance(like, torch.Tensor | np.ndarray) or like.ndim == 0:
        raise ConfigError(
            f"gather() needs one entry per sample, but got a single {type(like).__name__}, from which padding cannot "
            "be removed. Pass per-sample values, such as a loss with reduction='none'."
        )
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ConfigError(f"gather() cannot join entries of the shapes {sorted(shapes)}. Pad them, or pass a list.")
    return np.concatenate(parts)[:count] if isinstance(like, np.ndarray) else torch.cat(parts)[:count].to(like.device)


def reorder(values: Any, order: list[int]) -> Any:
    """The result of `join`, with its entries in another order."""
    if isinstance(values, Mapping | tuple):
        items = values.values() if isinstance(values, Mapping) else values
        return _rebuild(values, [reorder(item, order) for item in items])
    if isinstance(values, list):
        return [values[place] for place in order]
    return None if values is None else values[order]


def require_entries(values: Any, count: int) -> None:
    """Refuse values from which padding cannot be cut, as they lack an entry for each of `count` samples."""
    if isinstance(values, Mapping | tuple):
        for each in values.values() if isinstance(values, Mapping) else values:
            require_entries(each, count)
    elif (isinstance(values, list) or getattr(values, "ndim", 0) > 0) and len(values) != count:
        raise ConfigError(
            f"gather() needs one entry per sample to remove padding, but got {len(values)} entries for {count} "
            "samples. Keep the batch as the first dimension, and pass several values as a tuple or a dict."
        )


def _rebuild(container: Any, items: list[Any]) -> Any:
    if isinstance(container, Mapping):
        rebuilt = copy.copy(container) if isinstance(container, MutableMapping) else {}
        for name, item in zip(container, items, strict=True):
            rebuilt[name] = item
        return rebuilt
    return container._make(items) if hasattr(container, "_make") else type(container)(items)
