"""Joining and picking rows, whether they are an Arrow table or a list."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from samestep.errors import DataError
from samestep.sources import Ints, Rows
from samestep.spans import list_array, spans_of


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, without a copy where it is one already."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def take(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`."""
    if isinstance(rows, list):
        return [rows[index] for index in indices.tolist()]
    return pa.Table.from_arrays([_take_column(column, indices) for column in rows.columns], schema=rows.schema)


def concat(parts: Sequence[Rows]) -> Rows:
    """The parts one after another: a table if all are tables, and then without a copy."""
    parts = [part for part in parts if len(part)]
    if not parts or any(isinstance(part, list) for part in parts):
        return [row for part in parts for row in (part if isinstance(part, list) else part.to_pylist())]
    try:
        return parts[0] if len(parts) == 1 else pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"Rows cannot be joined: {error}. Give each column one type throughout the data.") from error


def _take_column(column: pa.ChunkedArray, indices: Ints) -> Any:
    # Arrow's own take visits every value of a list, which costs as much as half of decoding it from Parquet.
    spans = spans_of(column) if isinstance(column.type, pa.ListType) else None
    if spans is None:
        return column.take(indices)
    chosen = spans[indices]
    return list_array(chosen.joined(), chosen.lengths, column.type)
