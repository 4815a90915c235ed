"""Rows as packing needs them: a table of the token column and the columns that are aligned with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import DataError
from samestep.rows import Spans, copy_spans, is_list, is_number, offsets_of, spans_of
from samestep.sources import Ints, Rows

_REMADE = ("attention_mask", "position_ids")


def documents(rows: Rows, column: str) -> tuple[pa.Table, Ints]:
    """The columns that get packed, and each document's length."""
    columns = _from_dicts(rows, column) if isinstance(rows, list) else _from_table(rows, column)
    tokens = columns[column]
    if tokens is None:
        raise DataError(f"The column {column!r} must hold a list of numbers in every row. Tokenize the data first.")
    kept = {}
    for name, spans in columns.items():
        if spans is None or not np.array_equal(spans.offsets, tokens.offsets):
            raise DataError(
                f"The column {name!r} is not as long as {column!r} in every row, so it cannot be packed along with "
                "it. Remove that column from the data."
            )
        if name == "attention_mask" and not spans.values.all():
            raise DataError("The documents are padded already (attention_mask has zeros). Tokenize without padding.")
        if name not in _REMADE:
            kept[name] = spans.to_arrow()
    return pa.table(kept), tokens.lengths


def cut(table: pa.Table, rows: Ints, offsets: Ints, lengths: Ints) -> dict[str, Any]:
    """For each column of a table of documents, the values of these segments one after another."""
    values = {}
    for name in table.column_names:
        spans = spans_of(table[name])
        assert spans is not None
        values[name] = copy_spans(spans.values, spans.offsets[rows] + offsets, lengths)
    return values


def _from_table(table: pa.Table, column: str) -> dict[str, Spans | None]:
    _require(column, table.column_names)
    lists = [field.name for field in table.schema if is_list(field.type) and is_number(field.type.value_type)]
    if is_list(kind := table.schema.field(column).type) and pa.types.is_null(kind.value_type):  # All are empty.
        return {column: spans_of(table[column].cast(pa.list_(pa.int32())))}
    return {name: spans_of(table[name]) for name in (column, *lists)}


def _from_dicts(rows: list[Any], column: str) -> dict[str, Spans | None]:
    for row in rows:
        if not isinstance(row, Mapping):
            raise DataError(f"Packing needs rows such as {{{column!r}: [1, 2, 3]}}, but one is a {type(row).__name__}.")
        _require(column, row)
    sequences = [name for name, value in rows[0].items() if isinstance(value, list) or getattr(value, "ndim", 0)]
    columns = {name: _spans([row.get(name) for row in rows]) for name in {column: None} | dict.fromkeys(sequences)}
    return {name: spans for name, spans in columns.items() if name == column or (spans and len(spans.values))}


def _spans(values: list[Any]) -> Spans | None:
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:
        return None
    if not all(array.ndim == 1 and array.dtype.kind in "biuf" for array in arrays):
        return None
    joined = np.concatenate([array for array in arrays if len(array)] or [np.empty(0, np.int32)])
    return Spans(joined, offsets_of([len(array) for array in arrays]))


def _require(column: str, names: Any) -> None:
    if column not in names:
        raise DataError(
            f"There is no column {column!r} to pack, only {list(names)!r:.300}. Set a tokenizer, or Pack(column=...)."
        )
