"""Checks that rows which may meet in a batch agree on their columns, so that nothing is filled in or cast."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from samestep.errors import DataError
from samestep.rows import Rows
from samestep.rows.tables import common_kind, kind_of

type Kinds = dict[Any, Any]
"""Each column's kind of values, as `kind_of` gives it, or `_OPTIONAL`."""

_KEY, _UNTYPED, _OPTIONAL = b"samestep", b"untyped", b"optional"


def untyped(name: str, kind: pa.DataType, *, optional: bool = False) -> pa.Field:
    """The field of a column whose type may differ from table to table. An `optional` one may also be missing."""
    return pa.field(name, kind, metadata={_KEY: _OPTIONAL if optional else _UNTYPED})


def is_untyped(field: pa.Field) -> bool:
    return _KEY in (field.metadata or ())


def is_optional(field: pa.Field) -> bool:
    return is_untyped(field) and field.metadata[_KEY] == _OPTIONAL


def kinds_of(rows: Rows) -> Kinds | None:
    if not isinstance(rows, list):
        return {field.name: _kind(field) for field in rows.schema}
    return dict.fromkeys(rows[0]) if rows and isinstance(rows[0], Mapping) else None


def agreed(known: Kinds, known_place: str, found: Kinds, place: str) -> Kinds:
    """The kinds of both together."""
    if known == found:
        return known
    merged = {name: kind for kinds in (known, found) for name, kind in kinds.items() if kind == _OPTIONAL}
    if known.keys() - merged != found.keys() - merged:
        raise DataError(
            f"{known_place} has the columns {sorted(known, key=str)}, but {place} has {sorted(found, key=str)}. "
            "Give all of the data the same columns."
        )
    for name in [name for name in known if name not in merged]:
        try:
            merged[name] = common_kind(known[name], found[name])
        except TypeError:
            raise DataError(
                f"The column {name!r} holds {known[name]} in {known_place}, but {found[name]} in {place}. "
                "Cast it to one type, or remove it."
            ) from None
    return merged


def _kind(field: pa.Field) -> Any:
    return _OPTIONAL if is_optional(field) else None if is_untyped(field) else kind_of(field.type)
