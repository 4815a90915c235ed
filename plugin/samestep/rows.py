"""Joining and picking rows, whether they are an Arrow table or a list."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samestep.errors import DataError
from samestep.sources import Ints, Rows

_LONG_SPAN = 64
"""From this mean length on, copying spans one by one beats indexing each value."""


class Spans(NamedTuple):
    """A column of lists of numbers as NumPy arrays: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Ints

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def matrix(self) -> NDArray[Any] | None:
        """The column as a matrix, if it has rows and all are equally long."""
        lengths = self.lengths
        return self.values.reshape(len(lengths), lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else None

    def to_arrow(self) -> pa.Array:
        if self.offsets[-1] < 2**31:
            return pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values)
        return pa.LargeListArray.from_arrays(self.offsets, self.values)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, without a copy where it is one already."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def offsets_of(lengths: Any) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def list_parts(array: pa.Array) -> tuple[pa.Array, Ints]:
    """The values of a list array without nulls, and each row's offset in them."""
    if isinstance(array.type, pa.FixedSizeListType):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    return array.values.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0]


def spans_of(column: pa.Array | pa.ChunkedArray) -> Spans | None:
    """A view of a column that holds lists of numbers and no nulls. None for any other column."""
    if not is_list(column.type) or not is_number(column.type.value_type) or column.null_count:
        return None
    values, offsets = list_parts(whole(column))
    return None if values.null_count else Spans(values.to_numpy(zero_copy_only=False), offsets)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def copy_spans(values: NDArray[Any], starts: Ints, lengths: Ints, dtype: Any = None) -> NDArray[Any]:
    """`values[start:start + length]` for each pair, joined in new memory."""
    sizes = lengths.tolist()
    if sum(sizes) <= _LONG_SPAN * len(sizes):
        return values[ranges(starts, lengths)].astype(dtype or values.dtype, copy=False)
    return np.concatenate([values[at : at + n] for at, n in zip(starts.tolist(), sizes, strict=True)], dtype=dtype)


def take(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`."""
    if isinstance(rows, list):
        return [rows[index] for index in indices.tolist()]
    return pa.Table.from_arrays([_take_column(column, indices) for column in rows.columns], schema=rows.schema)


def _take_column(column: pa.ChunkedArray, indices: Ints) -> Any:
    # Arrow's own take visits every value of a list, which costs as much as half of decoding it from Parquet.
    spans = spans_of(column) if isinstance(column.type, pa.ListType) else None
    if spans is None:
        return column.take(indices)
    lengths, matrix = spans.lengths[indices], spans.matrix()
    values = copy_spans(spans.values, spans.offsets[indices], lengths) if matrix is None else matrix[indices].ravel()
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), values, type=column.type)


def concat(parts: Sequence[Rows]) -> Rows:
    """The parts one after another: a table if all are tables."""
    parts = [part for part in parts if len(part)]
    if not parts or any(isinstance(part, list) for part in parts):
        return [row for part in parts for row in (part if isinstance(part, list) else part.to_pylist())]
    try:
        return parts[0] if len(parts) == 1 else pa.concat_tables(parts, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise DataError(
            f"Rows that belong together cannot be joined: {error}. Give each column one type throughout the data. "
            "If the cause is an overflow, lower shuffle_buffer."
        ) from error
