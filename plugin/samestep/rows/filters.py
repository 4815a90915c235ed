"""Conditions on the values of rows, written as for Parquet: `[["stars", ">", 3], ["language", "in", ["en", "de"]]]`."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samestep.checks import suggest
from samestep.errors import ConfigError, DataError
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.objects import is_objects

FILTERS = "filters"
"""The entry of a source's identity."""
_COMPARISONS = {
    "==": "equal",
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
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

    @property
    def identity(self) -> dict[str, str]:
        return identity_of(json.dumps(self.groups[0] if len(self.groups) == 1 else self.groups, default=str))

    def columns(self, known: Collection[str]) -> list[str]:
        """The columns that are needed, of those that the data is `known` to have."""
        found = [_path(name, known)[0] for name in self.names]
        if unknown := [name for name in found if known and name not in known]:
            raise ConfigError(f"The filters name {unknown[0]!r}, which is no column. {suggest(unknown[0], known)}")
        return list(dict.fromkeys(found))

    def verdicts(self, rows: Rows) -> NDArray[np.bool_]:
        """For each row, whether it is kept."""
        values = {name: _values(rows, name) for name in self.names}
        held = [np.logical_and.reduce([_holds(each, values[each.name]) for each in group]) for group in self.groups]
        return np.asarray(np.logical_or.reduce(held))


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
        pa.array(value if _is_list(value) else [value])
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"The filter on {name!r} needs plain values of one type: {error}") from None
    return Condition(name, operator, value)


def _path(name: str, columns: Collection[str]) -> list[str]:
    """A column's own name may have dots too, as WebDataset's have."""
    parts = name.split(".")
    count = next((count for count in range(len(parts), 0, -1) if ".".join(parts[:count]) in columns), 1)
    return [".".join(parts[:count]), *parts[count:]]


def _values(rows: Rows, name: str) -> Any:
    """An Arrow array, with null where a row lacks the value."""
    if isinstance(rows, list):
        return _array([_inside(row, _path(name, row)) for row in rows], name)
    column, *keys = _path(name, rows.column_names)
    values = rows[column] if column in rows.column_names else pa.nulls(len(rows))
    while keys and pa.types.is_struct(values.type) and keys[0] in values.type.names:
        values = pc.struct_field(values, [keys.pop(0)])
    if keys or is_objects(values):
        return _array([_inside(value, keys) for value in values.to_pylist(maps_as_pydicts="lossy")], name)
    return values


def _inside(value: Any, keys: list[str]) -> Any:
    for each in keys:
        value = value.get(each) if isinstance(value, Mapping) else None
    return value


def _array(values: list[Any], name: str) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        examples = {type(value): value for value in values if value is not None}
        raise DataError(
            f"`filters` cannot compare the values of {name!r}, such as {list(examples.values())!r:.200}. Give them "
            'one type in "features", or repair the rows.'
        ) from None


def _holds(condition: Condition, values: Any) -> NDArray[np.bool_]:
    """No comparison holds for a null. It is "in" a list that has one, and "not in" any other."""
    name, operator, value = condition
    if values.null_count == len(values):
        return np.full(len(values), operator in _MEMBERSHIPS and (None in value) == (operator == "in"))
    try:
        if operator in _COMPARISONS:
            found = pc.call_function(_COMPARISONS[operator], [values, pa.scalar(value)]).fill_null(False)
        elif any(each is not None for each in value):
            found = pc.is_in(values, pa.array(value))
        else:
            found = pc.and_(values.is_null(), bool(value))
    except pa.ArrowException as error:
        raise DataError(
            f"`filters` does not fit its column {name!r}, which holds {values.type}: it cannot be compared with "
            f'{value!r:.100}. Change the filter, or the column\'s type in "features". {error!s:.200}'
        ) from None
    verdicts: NDArray[np.bool_] = found.to_numpy(zero_copy_only=False)
    return ~verdicts if operator == "not in" else verdicts
