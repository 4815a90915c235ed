"""The batch that rows give when there is no `collate_fn`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.rows.nested import map_tensors
from samestep.rows.objects import as_numbers, is_objects
from samestep.rows.spans import Spans, is_list, is_number, spans_of
from samestep.rows.tables import columns_of, whole

_NUMBERS = (int, float, np.number, np.bool_)


def collate(rows: Rows) -> Any:
    """Dict rows give a dict of columns, and tuple rows a tuple of them.

    A column of numbers, or of equally long lists of numbers, is a tensor. Lists of unequal length give a list of
    tensors, and anything else a list.
    """
    if isinstance(rows, pa.Table):
        return Columns(rows).batch(np.arange(len(rows)))
    first = rows[0]
    if _has_fields(first) and all(isinstance(row, tuple | list) and len(row) == len(first) for row in rows):
        columns = [_column(list(column)) for column in zip(*rows, strict=True)]
        return first._make(columns) if hasattr(first, "_make") else tuple(columns)
    return _column(rows)


@dataclass(frozen=True)
class AfterCollate:
    """A `collate_fn` that applies `finish` to the default batch. A loader makes that batch straight from Arrow."""

    finish: Callable[[Any], Any]

    def __call__(self, rows: list[Any]) -> Any:
        return self.finish(collate(rows))


class Columns:
    """A table made ready for cutting many batches from it."""

    def __init__(self, table: pa.Table) -> None:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        self._pickers = {name: _picker(column) for name, column in columns.items()}
        self._present = {
            name: column.is_valid().to_numpy()
            for name, column in columns.items()
            if column.null_count and is_objects(column)
        }

    def batch(self, indices: Ints) -> dict[str, Any]:
        """The batch of these rows, in memory of its own."""
        batch = {name: pick(indices) for name, pick in self._pickers.items()}
        for name, present in self._present.items():
            if not present[indices].any():
                del batch[name]
        return batch


def batch_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Arrow's integers become int64, which embeddings and losses want. uint64 would not fit."""
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint64 else dtype


def _picker(column: pa.ChunkedArray) -> Callable[[Ints], Any]:
    """A function that gives the column's part of the batch of some rows."""
    # Integers among floats become floats here, so that all batches have the same dtype.
    if not (numbers := as_numbers(column)).null_count:
        column = numbers
    if is_number(column.type) and not column.null_count:
        return _array_picker(whole(column).to_numpy(zero_copy_only=False))
    spans = spans_of(column)
    if spans is None:
        array = whole(column)
        return lambda indices: _with_floats_of(array.type, _column(array.take(indices).to_pylist()))
    if (matrix := spans.matrix()) is not None:
        return _array_picker(matrix)
    dtype = batch_dtype(spans.dtype)
    if (spans.lengths == spans.lengths[0]).all():
        return _rows_picker(spans, dtype)

    def pick(indices: Ints) -> Any:
        chosen = spans[indices]
        values, lengths = chosen.joined(dtype), chosen.lengths.tolist()
        if len(set(lengths)) == 1:
            return torch.from_numpy(values.reshape(len(lengths), lengths[0]))
        return list(torch.from_numpy(values).split(lengths))

    return pick


def _rows_picker(spans: Spans, dtype: np.dtype[Any]) -> Callable[[Ints], torch.Tensor]:
    """For long rows of one length that lie in several arrays."""
    rows = [row for array in spans.arrays for row in array.reshape(-1, spans.lengths[0])]
    return lambda indices: torch.from_numpy(np.array([rows[index] for index in indices.tolist()], dtype))


def _array_picker(values: NDArray[Any]) -> Callable[[Ints], torch.Tensor]:
    dtype = batch_dtype(values.dtype)
    return lambda indices: torch.from_numpy(values.take(indices, axis=0).astype(dtype, copy=False))


def _with_floats_of(kind: pa.DataType, column: Any) -> Any:
    """A column that was made from Python's floats, in the precision that its Arrow type has."""
    if isinstance(column, dict) and pa.types.is_struct(kind):
        return {field.name: _with_floats_of(field.type, column[field.name]) for field in kind}
    while is_list(kind):
        kind = kind.value_type
    if pa.types.is_floating(kind):
        return map_tensors(column, lambda tensor: tensor.to(getattr(torch, f"float{kind.bit_width}")))
    return column


def _has_fields(row: Any) -> bool:
    """A list counts as a tuple if it mixes types, as `[image, label]` does."""
    if isinstance(row, list):
        return len(set(map(type, row))) > 1 and not all(isinstance(value, _NUMBERS) for value in row)
    return isinstance(row, tuple)


def _column(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        alike = all(isinstance(value, torch.Tensor) and value.shape == first.shape for value in values)
        return torch.stack(values) if alike else map_tensors(values, torch.clone)
    if isinstance(first, Mapping) and (columns := columns_of(values)) is not None:
        return {name: _column(column) for name, column in columns.items()}
    if not _holds_numbers(first):
        return values
    if (tensor := _tensor(values)) is not None:
        return tensor
    if isinstance(first, _NUMBERS):
        return values
    tensors = [_tensor(value) for value in values]
    return values if any(tensor is None for tensor in tensors) else tensors


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value.dtype.kind in "biufc" if isinstance(value, np.ndarray) else isinstance(value, (*_NUMBERS, list))


def _tensor(value: Any) -> torch.Tensor | None:
    try:
        array = np.array(value)
    except ValueError:  # Ragged.
        return None
    if array.dtype == np.float64 and (array >= 2.0**63).any():  # NumPy turns large ints, such as hashes, into floats.
        exact = np.array(value, object)
        if all(isinstance(number, int) for number in exact.flat):
            array = exact.astype(np.uint64) if array.min() >= 0 else exact
    if array.dtype.kind not in "biufc":
        return None
    if array.dtype == np.uint64:
        array = array.view("<u8")  # torch knows only one of NumPy's two names for it.
    return torch.from_numpy(array if array.size or isinstance(value, np.ndarray) else array.astype(np.int64))
