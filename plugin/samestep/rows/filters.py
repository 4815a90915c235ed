"""Conditions on the values of rows, written as for Parquet: `[["stars", ">", 3], ["language", "in", ["en", "de"]]]`."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Number
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samestep.checks import suggest
from samestep.errors import ConfigError, DataError
from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.objects import is_objects

FILTERS = "filters"
"""The entry of a source's identity."""
_COMPARISONS = {
    "==": (pc.equal, eq),
    "=": (pc.equal, eq),
    "!=": (pc.not_equal, ne),
    "<": (pc.less, lt),
    "<=": (pc.less_equal, le),
    ">": (pc.greater, gt),
    ">=": (pc.greater_equal, ge),
}
_MEMBERSHIPS = ("in", "not in")
_SHOWN_CHARACTERS = 200


class Condition(NamedTuple):
    name: str
    """A column, or a key inside one, as in "meta.year"."""
    operator: str
    value: Any


class Filters:
    """A list of conditions that must all hold, or a list of such lists of which one must hold."""

    def __init__(self, written: Any) -> None:
        if not _is_list(written) or not written or not all(_is_list(each) and each for each in written):
            raise _malformed(written)
        groups = [written] if isinstance(written[0][0], str) else written
        self.groups = [[_condition(each, written) for each in group] for group in groups]
        self.names = list(dict.fromkeys(each.name for group in self.groups for each in group))

    def __str__(self) -> str:
        return json.dumps(self.groups[0] if len(self.groups) == 1 else self.groups, default=str)

    @property
    def identity(self) -> dict[str, str]:
        return identity_of(str(self))

    def columns(self, known: Collection[str]) -> list[str]:
        """The columns that are needed, if the data is `known` to have these."""
        return list(dict.fromkeys(_path(name, known)[0] for name in self.names))

    def check(self, schema: pa.Schema) -> None:
        """A misspelt name would count as null in every row, and so leave out rows without a word."""
        for name in self.names:
            kind = pa.struct(schema)
            for depth, part in enumerate(_path(name, schema.names)):
                if pa.types.is_null(kind) or pa.types.is_map(kind) or isinstance(kind, pa.BaseExtensionType):
                    break  # Any key may be there.
                if not pa.types.is_struct(kind):
                    raise ConfigError(f"The filters name {name!r}, but {kind} has no keys. Filter in a transform.")
                if part not in kind.names:
                    what = f"whose key {part!r} is not in the data" if depth else "which is no column"
                    remedy = f'{suggest(part, kind.names)} If only later rows have it, declare it in "features".'
                    raise ConfigError(f"The filters name {name!r}, {what}. {remedy}")
                kind = kind.field(part).type

    def verdicts(self, rows: Rows) -> NDArray[np.bool_]:
        """For each row, whether it is kept. A condition sees only the rows that those before it have not decided."""
        values, kept = {name: _values(rows, name) for name in self.names}, np.zeros(len(rows), bool)
        for group in self.groups:
            places = np.flatnonzero(~kept)
            for each in group:
                places = places[_holds(each, _at(values[each.name], places))]
            kept[places] = True
        return kept


def identity_of(text: str) -> dict[str, str]:
    """A long list of values would fill the state and every error."""
    return {FILTERS: text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}... {key(text):016x}"}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _malformed(written: Any) -> ConfigError:
    return ConfigError(
        f'"filters" is {written!r:.200}, but must be a list of conditions such as [["stars", ">", 3]], or a list of '
        "such lists."
    )


def _condition(each: Any, written: Any) -> Condition:
    if not (_is_list(each) and len(each) == 3 and isinstance(each[0], str) and isinstance(each[1], str)):
        raise _malformed(written)
    name, operator, value = each
    if operator not in (known := (*_COMPARISONS, *_MEMBERSHIPS)):
        raise ConfigError(f"The filter on {name!r} has the operator {operator!r}. Choose from: {', '.join(known)}.")
    value = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    if _is_list(value) != (operator in _MEMBERSHIPS):
        wanted = "a list of values" if operator in _MEMBERSHIPS else "a single value"
        raise ConfigError(f"The filter on {name!r} has {value!r:.200}, but {operator!r} takes {wanted}.")
    if value is None:
        raise ConfigError(f'No value is {operator} null. For {name!r}, write "in" or "not in" with [null].')
    try:
        pa.array(listed := value if _is_list(value) else [value])
        hash(tuple(listed))
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise ConfigError(f"The filter on {name!r} needs plain values of one type: {error}") from None
    return Condition(name, operator, value)


def _path(name: str, columns: Collection[str]) -> list[str]:
    """A column's own name may have dots too, as WebDataset's have."""
    parts = name.split(".")
    count = next((count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in columns), 1)
    return [".".join(parts[:count]), *parts[count:]]


def _values(rows: Rows, name: str) -> Any:
    """An Arrow array or a list, with null where a row lacks the value."""
    if isinstance(rows, list):
        return [_inside(row, _path(name, row)) for row in rows]
    column, *keys = _path(name, rows.column_names)
    values = rows[column] if column in rows.column_names else pa.nulls(len(rows))
    while keys and pa.types.is_struct(values.type) and keys[0] in values.type.names:
        values = pc.struct_field(values, [keys.pop(0)])
    if keys or is_objects(values) or pa.types.is_string_view(values.type):
        return [_inside(value, keys) for value in values.to_pylist(maps_as_pydicts="lossy")]
    return values


def _inside(value: Any, keys: list[str]) -> Any:
    for each in keys:
        value = value.get(each) if isinstance(value, Mapping) else None
    return value


def _at(values: Any, places: Ints) -> Any:
    if len(places) == len(values):
        return values
    return [values[place] for place in places.tolist()] if isinstance(values, list) else values.take(places)


def _holds(condition: Condition, values: Any) -> NDArray[np.bool_]:
    """No comparison holds for a null. It is "in" a list that has one, and "not in" any other."""
    found = None if isinstance(values, list) else _in_arrow(condition, values)
    if found is None:
        found = _in_python(condition, values if isinstance(values, list) else values.to_pylist())
    return np.array(found, bool) != (condition.operator == "not in")


def _in_arrow(condition: Condition, values: Any) -> Any:
    """None where Arrow finds no type that holds both sides."""
    _, operator, wanted = condition
    with suppress(pa.ArrowException):
        if operator in _COMPARISONS:
            # JSON has no dates, so a config writes them as text.
            is_date = isinstance(wanted, str) and pa.types.is_temporal(values.type)
            scalar = pa.scalar(wanted).cast(values.type) if is_date else pa.scalar(wanted)
            return _COMPARISONS[operator][0](values, scalar).fill_null(False)
        if any(each is not None for each in wanted):
            return pc.is_in(values, pa.array(wanted))
        return pc.and_(values.is_null(), bool(wanted))
    return None


def _in_python(condition: Condition, values: list[Any]) -> list[bool]:
    _, operator, wanted = condition
    listed = wanted if operator in _MEMBERSHIPS else [wanted]
    kind = next((_kind(type(each)) for each in listed if each is not None), None)
    others = {each for each in set(map(type, values)) - {type(None)} if _kind(each) is not kind}
    # A list of words takes any value, so that it can guard a comparison from "n/a" among numbers.
    if others and not (operator in _MEMBERSHIPS and kind in (str, None)):
        raise _unfit(condition, next(value for value in values if type(value) in others))
    if operator in _COMPARISONS:
        compare = _COMPARISONS[operator][1]
        try:
            return [value is not None and compare(value, wanted) for value in values]
        except TypeError:
            raise _unfit(condition, next(value for value in values if value is not None)) from None
    members = {*wanted, *(_numbers_in(wanted) if others else ())}
    return [not isinstance(value, list | dict) and value in members for value in values]


def _kind(of: type) -> type:
    return Number if of is not bool and issubclass(of, Number) else of


def _numbers_in(words: list[str | None]) -> list[int | float]:
    """Arrow finds the number 5 in ["5"], and a row's verdict must not depend on the rows around it."""
    found = []
    for word in filter(None, words):
        with suppress(ValueError):
            found.append(int(word) if word.isdigit() else float(word))
    return found


def _unfit(condition: Condition, value: Any) -> DataError:
    name, _, wanted = condition
    remedy = (
        f"put the condition {json.dumps([name, 'not in', [value[:100]]])} before this one"
        if isinstance(value, str)
        else 'use "in" or "not in" with a list of texts'
    )
    return DataError(
        f"`filters` does not fit its column {name!r}: {value!r:.100} cannot be compared with {wanted!r:.100}. Change "
        f"the filter to the column's type. If only a few rows have such a value, {remedy}."
    )
