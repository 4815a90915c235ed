"""Joining and picking rows, whether they are an Arrow table or a list."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import pyarrow as pa

from samestep.batching.spans import list_array, spans_of
from samestep.errors import DataError
from samestep.sources import Ints, Rows

_MAX_BYTES = 2**31 - 1
"""What one array of Arrow's ordinary types can hold."""
_LARGE_TYPES = {
    pa.string(): pa.large_string(),
    pa.string_view(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.binary_view(): pa.large_binary(),
}


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array that Arrow can take from, without a copy where it is one already."""
    if isinstance(column, pa.ChunkedArray):
        if "_view" in str(column.type) or (column.num_chunks > 1 and column.get_total_buffer_size() >= _MAX_BYTES):
            column = column.cast(retyped(column.type, _LARGE_TYPES, pa.large_list))
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def retyped(kind: pa.DataType, leaves: Mapping[Any, Any], list_of: Callable[[Any], Any] | None = None) -> pa.DataType:
    """A type with its leaves replaced, and perhaps its lists."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(retyped(field.type, leaves, list_of)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        same = pa.list_ if isinstance(kind, pa.ListType) else pa.large_list
        return (list_of or same)(retyped(kind.value_type, leaves, list_of))
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(retyped(kind.value_type, leaves, list_of), kind.list_size)
    return kind if isinstance(kind, pa.BaseExtensionType) else leaves.get(kind, kind)


def columns_of(rows: list[Any]) -> dict[Any, list[Any]] | None:
    """The columns of dict rows, with None for a missing key. None if a row is no dict."""
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        return None
    names = dict.fromkeys(chain.from_iterable(rows))
    if sum(map(len, rows)) == len(names) * len(rows):
        return {name: list(map(itemgetter(name), rows)) for name in names}
    return {name: [row.get(name) for row in rows] for name in names}


def take(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`."""
    if isinstance(rows, list):
        return [rows[index] for index in indices.tolist()]
    columns = [_take_column(column, indices) for column in rows.columns]
    return pa.Table.from_arrays(columns, rows.column_names, metadata=rows.schema.metadata)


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
        return whole(column).take(indices)
    chosen = spans[indices]
    return list_array(chosen.joined(), chosen.lengths, column.type)
