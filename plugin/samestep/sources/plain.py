"""Sources for data that needs no adapter: sequences and map-style data sets."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from samestep.errors import DataError
from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.rows.digest import digest
from samestep.runtime.faults import read_error
from samestep.runtime.seeding import seeded_call
from samestep.sources import Indexed

_SAMPLED_ROWS, _REPEATED_PROBES, _WATCHED_READS = 64, 32, 64
_ROWS, _FIELDS = "digest of sample rows", "digests of their fields"


def sampled_identity(source: Indexed) -> dict[str, Any]:
    """The identity of pure indexed data: its length, and a digest of rows from all over it."""
    count = min(len(source), _SAMPLED_ROWS)
    indices = np.array([i * (len(source) - 1) // max(count - 1, 1) for i in range(count)])
    return {"length": len(source), _ROWS: digest(source.fetch(indices))}


class MapStyle(Indexed):
    """Anything with `__len__` and `__getitem__`, and perhaps `__getitems__`."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._length: int | None = None
        self._is_array = type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biuf"
        self.pure = self._is_array or type(data) in (list, tuple, range, torch.Tensor)
        self._settings = _settings_of(data)
        self._moved_by_reading: set[str] = set()
        self._reads = 0
        self._takes_batches = callable(getattr(data, "__getitems__", None))
        self.fetch_one = None if self._takes_batches else partial(self._read, data.__getitem__)

    def __len__(self) -> int:
        return len(self._data) if self._length is None else self._length

    def fetch(self, indices: Ints) -> Rows:
        if not self._takes_batches:
            read = self._data.__getitem__ if self.pure else partial(self._read, self._data.__getitem__)
            return list(map(read, indices.tolist()))
        rows = self._read(self._data.__getitems__, indices.tolist())
        if not isinstance(rows, list | tuple) or len(rows) != len(indices):
            raise DataError(
                f"{type(self._data).__name__}.__getitems__ must return a list with a row for each of {len(indices)} "
                f"indices, but returned {rows!r:.100}. Leave joining the rows to a collate_fn."
            )
        return list(rows)

    def batch(self, indices: Ints) -> Any:
        return torch.from_numpy(np.asarray(self._data[indices])) if self._is_array else super().batch(indices)

    def identity(self) -> dict[str, Any]:
        if self.pure:
            return sampled_identity(self)
        # User code may be costly, so two rows have to do. They lie far apart, so reading them also shows the caches.
        self._reads = 0
        try:
            rows = seeded_call(0, self.fetch, np.array([len(self) // 2, len(self) - 1]))
        except Exception as error:
            raise read_error("the two rows that identify the data set", error, "Repair the data set.") from error
        if _differing(self._settings, _settings_of(self._data)) - self._moved_by_reading:
            # The data set was changed, as by set_epoch(). A new process would get other rows, so leave them out.
            return {"length": len(self)}
        return {"length": len(self), _ROWS: digest(rows), _FIELDS: _field_digests(rows)}

    def matches(self, identity: dict[str, Any]) -> bool:
        if identity.get("length") != len(self):
            return False
        first = self.identity()
        if _ROWS not in first.keys() & identity.keys() or first[_ROWS] == identity[_ROWS]:
            return True
        if self.pure:
            return False
        # A transform with a generator of its own gives other values each time. Then only the rest can be compared.
        fields = identity.get(_FIELDS)
        suspects = (isinstance(fields, dict) and _differing(fields, first[_FIELDS])) or {_ROWS}
        for _ in range(_REPEATED_PROBES):
            again = self.identity()
            suspects -= _differing(first, again) | _differing(first[_FIELDS], again.get(_FIELDS, {}))
            if not suspects:
                return True
        return False

    def head(self, length: int) -> Indexed:
        head = copy.copy(self)
        head._length = length
        return head

    def _read(self, read: Callable[[Any], Any], argument: Any) -> Any:
        """`read(argument)`. The first calls note the attributes that reading changes, which are no settings."""
        if self._reads >= _WATCHED_READS:
            return read(argument)
        self._reads += 1
        before = _settings_of(self._data)
        try:
            return read(argument)
        finally:
            self._moved_by_reading |= _differing(before, _settings_of(self._data))


def _settings_of(data: Any, depth: int = 2) -> dict[str, Any]:
    """The numbers among an object's attributes and among those of the objects that it holds, by their paths."""
    settings = {}
    for name, value in list(getattr(data, "__dict__", {}).items()):
        if isinstance(value, int | float):
            settings[name] = repr(value)
        elif depth:
            settings |= {f"{name}.{inner}": each for inner, each in _settings_of(value, depth - 1).items()}
    return settings


def _differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {name for name in one | other if one.get(name) != other.get(name)}


def _field_digests(rows: list[Any]) -> dict[str, str]:
    """A digest of each field, if the rows are dicts or tuples of a few."""
    fields: list[Mapping[Any, Any]] = [
        row if isinstance(row, Mapping) else dict(enumerate(row)) for row in rows if isinstance(row, Mapping | tuple)
    ]
    names = [name for name in fields[0] if isinstance(name, str | int)] if len(fields) == len(rows) else []
    return {str(name): digest([each.get(name) for each in fields]) for name in names[:_SAMPLED_ROWS]}
