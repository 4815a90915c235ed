"""One trip through a hand-written stream, made as a DataLoader would make it."""

import io
import operator
import os
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import GeneratorType
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from samestep.errors import DataError
from samestep.order.keys import key
from samestep.runtime.seeding import (
    borrowed_generators,
    generator_states,
    have_moved,
    seed_generators,
    set_generator_states,
)

_CONTAINERS = (dict, list, tuple, np.ndarray, torch.Tensor)
_SNAPSHOT_ITEMS, _SNAPSHOT_ATTRIBUTES = 8, 64


@dataclass
class WorkerInfo:
    """Stands in for torch's worker info, and notes whether the stream asks which worker it is in, or of how many."""

    number: int
    count: int
    seed: int
    dataset: Any
    asked: set[str] = field(default_factory=set)
    rng = None
    worker_method = "multiprocessing"

    @property
    def id(self) -> int:
        self.asked.add("id")
        return self.number

    @property
    def num_workers(self) -> int:
        self.asked.add("num_workers")
        return self.count


def pose_as(info: WorkerInfo | None) -> None:
    """Set what `get_worker_info()` returns in this worker process."""
    torch_worker._worker_info = info  # type: ignore[assignment]


@dataclass(frozen=True)
class Seeds:
    """The global generators are seeded anew every `rows` rows. Saved orders depend on this."""

    seed: int = 0
    name: str = ""
    rows: int = 1024

    def at(self, pass_index: int, row: int = 0) -> int:
        return key(self.seed, self.name, "piece", pass_index, 0, row // self.rows)


class Trip(Protocol):
    """The rows of one pass."""

    draws: bool
    """Whether its first rows drew from the global generators."""
    changes: bool
    """Whether its first rows or its end changed the stream object, so that later passes may depend on this one."""

    def fill(self, rows: list[Any], count: int) -> None:
        """Append `count` rows, or fewer at the end. After an error, `rows` has those before it."""

    def close(self) -> None: ...


class LocalTrip:
    """A trip in this process, under generators of its own.

    `setup` runs first, under the pass's seed plus `offset`. Once `seeds_itself()` is true, the generators run on.
    """

    def __init__(
        self,
        data: Any,
        seeds: Seeds,
        pass_index: int,
        offset: int = 0,
        setup: Callable[[], None] = lambda: None,
        seeds_itself: Callable[[], bool] = lambda: False,
    ) -> None:
        self._data, self._seeds, self._pass_index, self._seeds_itself = data, seeds, pass_index, seeds_itself
        self._rows: Iterator[Any] | None = None
        self._done = 0
        self.draws = self.changes = False
        with borrowed_generators():
            seed_generators((seeds.at(pass_index) + (offset << 32) + offset) % 2**64)
            setup()
            if callable(set_epoch := getattr(data, "set_epoch", None)):
                set_epoch(pass_index)
            self._states = generator_states()
        self._at_first = snapshot(data, sees_generators=True)

    def fill(self, rows: list[Any], count: int) -> None:
        is_first, before = self._rows is None, self._states
        wanted_length = len(rows) + count
        with borrowed_generators():
            set_generator_states(before)
            self._rows = self._rows or rows_of(self._data)
            while count:
                inside, had = self._done % self._seeds.rows, len(rows)
                if self._done and not inside and not self._seeds_itself():
                    seed_generators(self._seeds.at(self._pass_index, self._done))
                wanted = min(count, self._seeds.rows - inside)
                rows.extend(islice(self._rows, wanted))
                self._done += len(rows) - had
                count = count - wanted if len(rows) - had == wanted else 0
            self._states = generator_states()
        if is_first:
            self.draws = have_moved(before, self._states)
        if is_first or len(rows) < wanted_length:
            self.changes = self.changes or snapshot(self._data, sees_generators=True) != self._at_first

    def close(self) -> None:
        self._rows = iter(())


def repeat_passes(first: int, stop: int, repeat: Callable[[int], str | None]) -> None:
    """Go through earlier passes, since a stream that counts its epochs or shuffles in place depends on them.

    `repeat` reads a pass and gives the digest of its first rows. It gives None if the stream stays unchanged.
    """
    previous = None
    for pass_index in range(first, stop):
        found = repeat(pass_index)
        if found in (None, previous):
            return
        previous = found


def may_depend_on_history(data: Any, first_rows_change_it: bool) -> bool:
    """Whether an earlier pass is worth reading. Without `set_epoch`, a stream may count its epochs at their end."""
    return first_rows_change_it or not hasattr(data, "set_epoch")


def rows_of(data: Any) -> Iterator[Any]:
    """A stream's rows, copied. It calls `iter()` once and never `next()` after the end: either may rewind a stream."""
    return _copies(_explained(iter, data))


def _copies(rows: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            row = _explained(next, rows)
        except StopIteration:
            return
        yield copied(row)


def _explained(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except AttributeError as error:
        if error.obj is None and error.name in ("id", "num_workers", "seed", "dataset"):
            raise DataError(
                f"The stream may expect a DataLoader worker, but get_worker_info() is None here ({error}). Let it "
                "yield all rows in that case, or use samestep.prepare(DataLoader(stream, num_workers=...))."
            ) from error
        raise


def copied(row: Any) -> Any:
    """A row that stays as it is when its maker refills the list, dict or array that it has yielded."""
    kind = type(row)
    if kind is dict:
        return {name: copied(value) for name, value in row.items()}
    if kind is list:
        return list(map(copied, row)) if row and isinstance(row[0], _CONTAINERS) else row.copy()
    if kind is tuple:
        return tuple(map(copied, row))
    if kind is torch.Tensor and not row.requires_grad:
        return row.clone()
    return row.copy() if kind is np.ndarray else row


def file_offsets(data: Any) -> list[int]:
    """How far the open files among an object's attributes have been read."""
    offsets = []
    for value in getattr(data, "__dict__", {}).values():
        with suppress(OSError, ValueError):
            offsets += [os.lseek(value.fileno(), 0, os.SEEK_CUR)] if isinstance(value, io.IOBase) else []
    return offsets


def snapshot(value: Any, sees_generators: bool = False, depth: int = 3) -> Any:
    """A cheap value that differs once an object has been changed, in the ways in which streams change themselves.

    A Python generator does not show how far it is. With `sees_generators`, each look at one differs.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value if value == value else "nan"
    if isinstance(value, GeneratorType) and sees_generators:
        return object()
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state())
    if isinstance(value, np.ndarray | torch.Tensor):
        return id(value), repr(value[:_SNAPSHOT_ITEMS] if value.ndim == 1 else value.shape)
    if isinstance(value, list | tuple):
        items = value[:_SNAPSHOT_ITEMS] if depth else ()
        return id(value), len(value), [snapshot(item, sees_generators, depth - 1) for item in items]
    place = None
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "_io", "itertools"):
        place = object() if sees_generators else operator.length_hint(value)
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inner = list(islice(entries.values(), _SNAPSHOT_ATTRIBUTES if depth else 0))
    return id(value), place, len(entries), [snapshot(item, sees_generators, depth - 1) for item in inner]
