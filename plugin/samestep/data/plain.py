"""Sources for data that needs no adapter: sequences, map-style data sets, Arrow tables and iterables."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from samestep.batching.digest import digest
from samestep.errors import DataError
from samestep.order.keys import indexed_order
from samestep.seeding import borrowed_generators, seed_generators
from samestep.sources import Indexed, Ints, Piece, Rows, Stream
from samestep.stream.lanes import first_rows_digest

_SAMPLED_ROWS, _REPEATED_PROBES = 64, 32


def sampled_identity(source: Indexed) -> dict[str, Any]:
    """The identity of pure indexed data: its length, and a digest of rows from all over it."""
    count = min(len(source), _SAMPLED_ROWS)
    indices = np.array([i * (len(source) - 1) // max(count - 1, 1) for i in range(count)])
    return {"length": len(source), "digest of sample rows": digest(source.fetch(indices))}


class MapStyle(Indexed):
    """Anything with `__len__` and `__getitem__`, and perhaps `__getitems__`."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._is_array = type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biuf"
        self.pure = self._is_array or type(data) in (list, tuple, range, torch.Tensor)
        self._settings = _settings_of(data)
        self.fetch_one = None if callable(getattr(data, "__getitems__", None)) else data.__getitem__

    def __len__(self) -> int:
        return len(self._data)

    def fetch(self, indices: Ints) -> Rows:
        if self.fetch_one:
            return [self._data[index] for index in indices.tolist()]
        rows = self._data.__getitems__(indices.tolist())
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
        if _settings_of(self._data) != self._settings:
            return {"length": len(self)}  # As after set_epoch(): a new process would get other rows.
        # User code may be costly, so two rows have to do.
        with borrowed_generators():
            seed_generators(0)
            try:
                rows = self.fetch(np.array([len(self) // 2, len(self) - 1]))
            except Exception as error:
                raise DataError(f"Cannot read the two rows that identify the data set: {error!r}") from error
        self._settings = _settings_of(self._data)
        return {"length": len(self), "digest of sample rows": digest(rows)}

    def matches(self, identity: dict[str, Any]) -> bool:
        if identity.get("length") != len(self):
            return False
        first = self.identity()
        if first == identity or "digest of sample rows" not in first.keys() & identity.keys():
            return True
        # A transform with a generator of its own gives other rows each time. Then only the length can be compared.
        return not self.pure and any(self.identity() != first for _ in range(_REPEATED_PROBES))


def _settings_of(data: Any, depth: int = 2) -> dict[str, Any]:
    """The numbers among an object's attributes, and among those of the objects that it holds."""
    return {
        name: value if isinstance(value, int | float) else depth and _settings_of(value, depth - 1)
        for name, value in getattr(data, "__dict__", {}).items()
    }


class Reiterable(Stream):
    """Anything whose `__iter__` starts from the beginning. It is one unit, and a resume replays it."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        if callable(set_epoch := getattr(self._data, "set_epoch", None)):
            set_epoch(pass_index)
        rows = iter(self._data)
        while True:
            piece: list[Any] = []
            try:
                piece.extend(islice(rows, size))
            except Exception:
                yield Piece(piece)  # So that the error is reported at its own row.
                raise
            if not piece:
                return
            yield Piece(piece)

    def unit_name(self, unit: int) -> str:
        return f"the {type(self._data).__name__}"

    def identity(self) -> dict[str, Any]:
        return {"digest of the first rows": self._first_rows_digest}

    @cached_property
    def _first_rows_digest(self) -> str:
        first = first_rows_digest(self)
        if first != first_rows_digest(self):
            raise DataError(
                f"Two trips through {self.unit_name(0)} began with different rows, so it cannot be resumed. Make "
                "__iter__ start from the beginning and yield the same rows each time; samestep does the shuffling."
            )
        return first


class IndexedAsStream(Stream):
    """Indexed data for packing and mixing: each unit is a stretch of the pass's permutation."""

    def __init__(self, source: Indexed, seed: int | None = None) -> None:
        self._source, self._seed = source, seed
        self.pure, self.marks_fit_any_size = source.pure, True
        self.units = min(-(-len(source) // 256), 1024)

    def shuffled_by(self, seed: int) -> Stream:
        return IndexedAsStream(self._source, seed)

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        first, stop = self._first_place(unit), self._first_place(unit + 1)
        for place in range(first + (mark or 0), stop, size):
            end = min(place + size, stop)
            yield Piece(self._source.fetch(self._rows(np.arange(place, end), pass_index)), end - first)

    def unit_name(self, unit: int) -> str:
        return f"part {unit} of the data set"

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        return "", int(self._rows(np.array([self._first_place(unit) + row]), pass_index)[0])

    def identity(self) -> dict[str, Any]:
        return self._source.identity()

    def matches(self, identity: dict[str, Any]) -> bool:
        return self._source.matches(identity)

    def to_rows(self, table: pa.Table) -> list[Any]:
        return self._source.to_rows(table)

    def _first_place(self, unit: int) -> int:
        return unit * len(self._source) // self.units

    def _rows(self, places: Ints, pass_index: int) -> Ints:
        return indexed_order(places + pass_index * len(self._source), len(self._source), self._seed)
