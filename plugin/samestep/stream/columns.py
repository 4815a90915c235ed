"""Checks that rows which may meet in a batch agree on their columns, so that nothing is filled in or cast."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import pyarrow as pa

from samestep.batching.spans import is_list
from samestep.errors import DataError
from samestep.sources import Rows

Kinds: TypeAlias = dict[Any, Any]
"""Each column's kind of values: a word, a list of one kind, a dict of kinds, or None for any."""

_WORDS = {
    "integer": pa.types.is_integer,
    "float": pa.types.is_floating,
    "text": lambda kind: kind in (pa.string(), pa.large_string(), pa.string_view()),
    "bytes": lambda kind: kind in (pa.binary(), pa.large_binary(), pa.binary_view()),
}


def kinds_of(rows: Rows) -> Kinds | None:
    if not isinstance(rows, list):
        return {field.name: _kind(field.type) for field in rows.schema}
    return dict.fromkeys(rows[0]) if rows and isinstance(rows[0], Mapping) else None


def agreed(known: Kinds, known_place: str, found: Kinds, place: str) -> Kinds:
    """The kinds of both together."""
    if known == found:
        return known
    if known.keys() != found.keys():
        raise DataError(
            f"{known_place} has the columns {sorted(known, key=str)}, but {place} has {sorted(found, key=str)}. "
            "Give all of the data the same columns."
        )
    merged = {}
    for name in known:
        try:
            merged[name] = _merged(known[name], found[name])
        except TypeError:
            raise DataError(
                f"The column {name!r} holds {known[name]} in {known_place}, but {found[name]} in {place}. "
                "Cast it to one type, or remove it."
            ) from None
    return merged


def _kind(kind: pa.DataType) -> Any:
    if pa.types.is_null(kind):
        return None
    if is_list(kind):
        return [_kind(kind.value_type)]
    if pa.types.is_struct(kind):
        return {field.name: _kind(field.type) for field in kind}
    return next((word for word, fits in _WORDS.items() if fits(kind)), None) or str(kind)


def _merged(first: Any, second: Any) -> Any:
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [_merged(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _merged(first.get(name), second.get(name)) for name in first | second}
    raise TypeError
