"""Keeps a row's single values, such as its id, beside its newly made tokens."""

from collections.abc import Collection, Mapping
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import pyarrow as pa

from samestep.rows import Rows
from samestep.rows.columns import is_untyped, untyped
from samestep.rows.objects import ABSENT, is_objects, objects


def with_metadata(made: dict[str, pa.Array], rows: Rows, without: Collection[str]) -> Rows:
    """The new columns, after those of `rows` that hold single values. Packing would take a list for token-aligned."""
    gone = {*without, *made}
    if not isinstance(rows, list):
        pairs = zip(rows.schema, rows.columns, strict=True)
        kept = [found for field, column in pairs if field.name not in gone and (found := _kept(field, column))]
        fields, columns = zip(*kept, *((pa.field(name, each.type), each) for name, each in made.items()), strict=True)
        return pa.Table.from_arrays(list(columns), schema=pa.schema(fields))
    # Python rows stay Python rows: Arrow would cast, or refuse, a column whose type differs from row to row.
    result = [
        {name: value for name, value in row.items() if name not in gone and _is_single(value)}
        if isinstance(row, Mapping)
        else {}
        for row in rows
    ]
    for name, column in made.items():
        values, ends = column.values.to_numpy(), column.offsets.to_numpy()
        for row, start, stop in zip(result, ends[:-1], ends[1:], strict=True):
            row[name] = values[start:stop].tolist()
    return result


def _kept(field: pa.Field, column: Any) -> tuple[pa.Field, Any] | None:
    """A column without what is no single value."""
    is_single = not (pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType))
    if not is_untyped(field):
        return (field, column) if is_single else None
    if is_objects(field):
        cells = zip(column.to_pylist(), column.is_valid().to_pylist(), strict=True)
        column = objects([value if is_there and _is_single(value) else ABSENT for value, is_there in cells])
    elif not is_single:
        column = objects([ABSENT] * len(column))
    # Other rows may hold single values there, or lack the column.
    return untyped(field.name, column.type, optional=True), column


def _is_single(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, str | bytes | Number | date | time | timedelta)
        or getattr(value, "ndim", None) == 0
    )
