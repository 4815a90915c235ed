"""Notices that a stream object has changed, without copying it.

It looks a few levels deep and at the first items of long lists, which is where counters and shuffles show.
"""

import io
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.runtime.seeding import comparable_state

_DEPTH, _ITEMS, _ATTRIBUTES = 3, 8, 64
_OPAQUE_ITERATORS = ("builtins", "_io", "itertools")


class Snapshot(NamedTuple):
    """Two snapshots of an object differ if it has changed in between."""

    values: list[Any]
    holds_iterator: bool
    """True if the object holds a generator, file or the like, which may move on without showing it."""


def snapshot(stream: Any) -> Snapshot:
    parts = list(_parts(stream, _DEPTH))
    return Snapshot(list(map(_summary, parts)), any(map(_is_opaque_iterator, parts)))


def file_offsets(stream: Any) -> list[int]:
    """How far the open files among an object's attributes have been read."""
    offsets = []
    for value in getattr(stream, "__dict__", {}).values():
        with suppress(OSError, ValueError):
            offsets += [os.lseek(value.fileno(), 0, os.SEEK_CUR)] if isinstance(value, io.IOBase) else []
    return offsets


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """A value, and the first of the values that it holds."""
    yield value
    if isinstance(value, list | tuple):
        inner = value[:_ITEMS]
    else:
        inner = list(
            islice((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values(), _ATTRIBUTES)
        )
    for each in inner if depth else ():
        yield from _parts(each, depth - 1)


def _summary(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value if value == value else "nan"
    if isinstance(value, np.ndarray | torch.Tensor):
        return id(value), repr(value[:_ITEMS] if value.ndim == 1 else value.shape)
    if _is_opaque_iterator(value):
        return id(value), operator.length_hint(value)
    content = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    return comparable_state(value) or (id(value), len(content))


def _is_opaque_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and type(value).__module__ in _OPAQUE_ITERATORS
