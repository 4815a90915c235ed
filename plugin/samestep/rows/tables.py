"""Joining and picking rows, whether they are an Arrow table or a list."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from operator import itemgetter
from typing import Any

import pyarrow as pa

from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.rows.objects import OBJECTS, is_objects, objects
from samestep.rows.spans import is_list, list_array, spans_of

_MAX_BYTES = 2**31 - 1
"""The most that an array with 32-bit offsets can hold."""
_LARGE_TYPES = {
    pa.string(): pa.large_string(),
    pa.string_view(): pa.large_string(),
    pa.binary(): pa.large_binary(),
    pa.binary_view(): pa.large_binary(),
}
_WORDS = {
    "integer": pa.types.is_integer,
    "float": pa.types.is_floating,
    "text": lambda kind: kind in (pa.string(), pa.large_string(), pa.string_view()),
    "bytes": lambda kind: kind in (pa.binary(), pa.large_binary(), pa.binary_view()),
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
    if isinstance(kind, pa.MapType):
        return pa.map_(retyped(kind.key_type, leaves, list_of), retyped(kind.item_type, leaves, list_of))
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


def as_list(rows: Rows) -> list[Any]:
    """Rows as Python values."""
    if isinstance(rows, list):
        return rows
    found: list[Any] = rows.to_pylist()
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if column.null_count and is_objects(column):
            for row, is_absent in zip(found, column.is_null().to_pylist(), strict=True):
                if is_absent:
                    del row[name]
    return found


def take(rows: Rows, indices: Ints) -> Rows:
    """The rows at `indices`."""
    if isinstance(rows, list):
        return [rows[index] for index in indices.tolist()]
    columns = [_take_column(column, indices) for column in rows.columns]
    fields = [field.with_type(column.type) for field, column in zip(rows.schema, columns, strict=True)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, rows.schema.metadata))


def concat(parts: Sequence[Rows]) -> Rows:
    """The parts one after another: a table if all are tables. No value changes, whatever the other parts hold."""
    tables: list[Any] = [part for part in parts if len(part)]
    if not tables or any(isinstance(part, list) for part in tables):
        return [row for part in tables for row in as_list(part)]
    if all(table.schema == tables[0].schema for table in tables[1:]):
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables)
    fields = {field.name: field for table in tables for field in table.schema if field.metadata}
    names = dict.fromkeys(name for table in tables for name in table.column_names)
    columns = [_joined_column(tables, name) for name in names]
    schema = [
        fields.get(name, pa.field(name, pa.null())).with_type(c.type) for name, c in zip(names, columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(schema, tables[0].schema.metadata))


def kind_of(kind: pa.DataType) -> Any:
    """What a type holds, whatever its width: a word, a list of one kind, a dict of kinds, or None for only nulls."""
    if pa.types.is_null(kind):
        return None
    if is_list(kind):
        return [kind_of(kind.value_type)]
    if pa.types.is_struct(kind):
        return {field.name: kind_of(field.type) for field in kind}
    return next((word for word, fits in _WORDS.items() if fits(kind)), None) or str(kind)


def common_kind(first: Any, second: Any) -> Any:
    """The kind that holds both. Raises TypeError if there is none."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [common_kind(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: common_kind(first.get(name), second.get(name)) for name in first | second}
    raise TypeError


def _joined_column(tables: list[pa.Table], name: str) -> pa.ChunkedArray:
    """In a common Arrow type where there is one, and otherwise as objects."""
    parts = [table.select([name] if name in table.column_names else []) for table in tables]
    fields = [field for part in parts for field in part.schema]
    # Joining structs would add the missing keys to each. That is wrong for `untyped` fields, which have metadata.
    structs = {str(field.type) for field in fields if "struct<" in str(field.type)}
    if not (any(map(is_objects, fields)) or (len(structs) > 1 and any(field.metadata for field in fields))):
        with suppress(TypeError, pa.ArrowException):
            reduce(common_kind, (kind_of(field.type) for field in fields))
            return pa.concat_tables(parts, promote_options="permissive")[name]
    chunks = []
    for part in parts:
        if not part.num_columns:
            chunks.append(OBJECTS.wrap_array(pa.nulls(len(part), OBJECTS.storage_type)))
        else:
            chunks += part[name].chunks if is_objects(part[name]) else [objects(part[name].to_pylist())]
    return pa.chunked_array(chunks, OBJECTS)


def _take_column(column: pa.ChunkedArray, indices: Ints) -> Any:
    # Arrow's own take visits every value of a list, which costs as much as half of decoding it from Parquet.
    spans = spans_of(column) if isinstance(column.type, pa.ListType) else None
    if spans is None:
        return whole(column).take(indices)
    chosen = spans[indices]
    return list_array(chosen.joined(), chosen.lengths, column.type)
