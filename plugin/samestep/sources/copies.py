"""Copies what user code yields, because it may refill the same object for its next yield."""

import copy
from collections.abc import MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import is_dataclass
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_IMMUTABLE = frozenset((int, float, bool, str, bytes, NoneType))
_CONTAINERS = (MutableMapping, MutableSequence, MutableSet, tuple, SimpleNamespace, np.ndarray, torch.Tensor)
_COPY_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")


def copied(row: Any) -> Any:
    """A deep copy of the containers and plain objects in a row. Others, such as images and open files, are shared."""
    kind = type(row)
    if kind in _IMMUTABLE:
        return row
    # The usual kinds come first, because `deepcopy` would take a millisecond for a list of tokens.
    if kind is dict:
        return {name: copied(value) for name, value in row.items()}
    if kind in (list, tuple):
        return kind(row if _IMMUTABLE.issuperset(map(type, row)) else map(copied, row))
    if kind is torch.Tensor:
        return row.clone()  # `deepcopy` would copy all that a slice was cut from.
    if isinstance(row, _CONTAINERS) or is_dataclass(row) or _is_plain_object(row):
        with suppress(TypeError, RuntimeError, copy.Error):  # It holds something that cannot be copied.
            return copy.deepcopy(row)
    return row


def _is_plain_object(row: Any) -> bool:
    """Whether an object is no more than its attributes."""
    has_attributes = hasattr(row, "__dict__") or hasattr(row, "__slots__")
    return has_attributes and all(getattr(type(row), name) is getattr(object, name) for name in _COPY_METHODS)
