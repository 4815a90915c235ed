"""Indexed data that lies in an Arrow table, in memory or memory-mapped."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from samestep.order.arrays import Ints, offsets_of
from samestep.rows.collate import batch_dtype, collate
from samestep.rows.nested import map_tensors
from samestep.rows.spans import is_number, spans_of
from samestep.rows.tables import retyped
from samestep.sources import Indexed
from samestep.sources.plain import sampled_identity


class TableRows(Indexed):
    """The rows of a table of any number of chunks, which Arrow's own `take` would first join.

    `selection` picks and orders the rows. `narrow_floats` makes batches float32.
    """

    pure = True

    def __init__(self, table: pa.Table, selection: Ints | None = None, narrow_floats: bool = False) -> None:
        self._table, self._selection, self._narrow_floats = table, selection, narrow_floats
        self._arrays: dict[int, dict[str, NDArray[Any] | None]] = {}

    def __len__(self) -> int:
        return len(self._table if self._selection is None else self._selection)

    def identity(self) -> dict[str, Any]:
        return sampled_identity(self)

    def head(self, length: int) -> Indexed:
        if self._selection is None:
            return TableRows(self._table.slice(0, length), None, self._narrow_floats)
        return TableRows(self._table, self._selection[:length], self._narrow_floats)

    def fetch(self, indices: Ints) -> pa.Table:
        rows = self._gather(self._places(indices))
        return rows.cast(self._narrow_schema) if self._narrow_floats else rows

    def batch(self, indices: Ints) -> dict[str, Any]:
        places = self._places(indices)
        chunks = [(self._arrays.get(chunk) or self._view(chunk), row) for chunk, row in places]
        batch = {name: _stack(chunks, name) for name in chunks[0][0]}
        if others := [name for name, column in batch.items() if column is None]:
            batch |= collate(self._gather(places).select(others))
        return map_tensors(batch, _narrow) if self._narrow_floats else batch

    @cached_property
    def _narrow_schema(self) -> pa.Schema:
        floats = dict.fromkeys([pa.float16(), pa.float64()], pa.float32())
        return pa.schema([field.with_type(retyped(field.type, floats)) for field in self._table.schema])

    @cached_property
    def _chunks(self) -> tuple[list[pa.RecordBatch], Ints]:
        chunks = self._table.to_batches()
        return chunks, offsets_of([len(chunk) for chunk in chunks])

    def _places(self, indices: Ints) -> list[tuple[int, int]]:
        """Each row's chunk, and its row in there."""
        rows, offsets = indices if self._selection is None else self._selection[indices], self._chunks[1]
        chunks = offsets.searchsorted(rows, side="right") - 1
        return list(zip(chunks.tolist(), (rows - offsets[chunks]).tolist(), strict=True))

    def _gather(self, places: list[tuple[int, int]]) -> pa.Table:
        chunks = self._chunks[0]
        return pa.Table.from_batches([chunks[chunk].slice(row, 1) for chunk, row in places]).combine_chunks()

    def _view(self, chunk: int) -> dict[str, NDArray[Any] | None]:
        """A chunk's columns as NumPy views. None for those that are no numbers, or are ragged."""
        rows, arrays = self._chunks[0][chunk], self._arrays.setdefault(chunk, {})
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            if is_number(column.type) and not column.null_count:
                arrays[name] = column.to_numpy(zero_copy_only=False)
            else:
                arrays[name] = spans.matrix() if (spans := spans_of(column)) else None
        return arrays


def _stack(rows: list[tuple[dict[str, Any], int]], name: str) -> torch.Tensor | None:
    """None unless all the rows' chunks have a view of this column, of one width."""
    if (first := rows[0][0][name]) is None:
        return None
    try:
        return torch.from_numpy(np.array([arrays[name][row] for arrays, row in rows], batch_dtype(first.dtype)))
    except (TypeError, ValueError):
        return None


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
