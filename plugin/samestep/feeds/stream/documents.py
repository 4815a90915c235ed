"""Rows as packing needs them: a table of the token column and the columns that are aligned with it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import DataError
from samestep.feeds.stream.examples import fit_examples
from samestep.order.arrays import Ints
from samestep.order.packing import Pack
from samestep.rows import Rows
from samestep.rows.columns import is_optional, untyped
from samestep.rows.labels import MASKS
from samestep.rows.objects import as_numbers, is_objects
from samestep.rows.spans import is_list, is_number, lengths_of, list_array, spans_of
from samestep.rows.tables import columns_of
from samestep.sources import Stream
from samestep.transforms.chat import IS_CHAT, holds_chat

_REMADE = ("attention_mask", "position_ids")
_EMPTY_DOCUMENTS = pa.list_(pa.null())


def packing_of(stream: Stream, pack: Pack | None) -> Pack | None:
    """How one source is packed."""
    return pack and replace(pack, method=pack.method or ("best_fit" if holds_chat(stream) else "concat"))


def documents(rows: Rows, pack: Pack, *, as_format_1: bool = False) -> tuple[pa.Table, Ints, Counter[str]]:
    """The columns that get packed, each document's length, and how many are truncated or left out.

    The order of format 1 keeps every token.
    """
    column = pack.column
    table = _from_dicts(rows, column) if isinstance(rows, list) else _without_objects(rows)
    _require(column, names := table.column_names)
    if table[column].type == _EMPTY_DOCUMENTS:
        table, names = pa.table({column: table[column].cast(pa.list_(pa.int32()))}), [column]
    if (lengths := lengths_of(table[column])) is None:
        raise DataError(f"The column {column!r} must hold a list of numbers in every row. Tokenize the data first.")
    others = [f.name for f in table.schema if f.name != column and is_list(f.type) and is_number(f.type.value_type)]
    for name in MASKS:
        if name in names and name not in others and table[name].null_count < len(table):
            raise _no_mask(name)
    for name in others:
        spans = spans_of(table[name])
        if spans is None or not np.array_equal(spans.lengths, lengths):
            raise DataError(
                f"The column {name!r} is not as long as {column!r} in every row, so it cannot be packed along with "
                "it. Remove that column from the data."
            )
        if name == "attention_mask" and not spans.joined().all():
            raise DataError("The documents are padded already (attention_mask has zeros). Tokenize without padding.")
    table, is_chat = table.select([column, *(name for name in others if name not in _REMADE)]), IS_CHAT in names
    if table[column].type.value_type == pa.uint64():
        # NumPy would join these with another source's signed ids as floats.
        table = table.set_column(0, column, table[column].cast(pa.list_(pa.int64())))
    if as_format_1 or not (is_chat or pack.overflow or pack.method == "best_fit"):
        return table, lengths, Counter()
    return fit_examples(table, lengths, pack, is_chat=is_chat)


def _without_objects(table: pa.Table) -> pa.Table:
    """Lists that mix integers and floats become floats. A key that only some rows have is no part of a document."""
    for place, field in enumerate(table.schema):
        if is_objects(field) and (not is_optional(field) or field.name in ("labels", *MASKS)):
            column = as_numbers(table.column(place))
            table = table.set_column(place, untyped(field.name, column.type), column)
    return table


def _from_dicts(rows: list[Any], column: str) -> pa.Table:
    for row in rows:
        if not isinstance(row, Mapping):
            raise DataError(f"Packing needs rows such as {{{column!r}: [1, 2, 3]}}, but one is a {type(row).__name__}.")
        _require(column, row)
        for name in MASKS:
            if row.get(name) is not None and _numbers(row[name]) is None:
                raise _no_mask(name)
    columns = columns_of(rows) or {}
    return pa.table({name: _lists(values) for name, values in columns.items() if isinstance(name, str)})


def _lists(values: list[Any]) -> pa.Array:
    """A column with a null in place of whatever is no list of numbers."""
    arrays = [_numbers(value) for value in values]
    filled = [array for array in arrays if array is not None and len(array)]
    if not filled or any(array is None for array in arrays):
        kind = pa.float64() if filled else pa.null()
        return pa.array([None if array is None else array.tolist() for array in arrays], pa.list_(kind))
    return list_array(np.concatenate(filled), np.array(list(map(len, values))))


def _numbers(value: Any) -> np.ndarray[Any, Any] | None:
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.ndim == 1 and array.dtype.kind in "biuf" else None


def _no_mask(name: str) -> DataError:
    return DataError(f"The mask {name!r} must hold one number per token. Rename the column if it is no loss mask.")


def _require(column: str, names: Any) -> None:
    if column not in names:
        raise DataError(
            f"There is no column {column!r} to pack, only {list(names)!r:.300}. Set a tokenizer, or Pack(column=...)."
        )
