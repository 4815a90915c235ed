"""Keeps Python values exact in a table: in Arrow's own types where those hold them, and pickled where they do not."""

import pickle
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

_ARROW_TYPES = {NoneType: pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_MAX_DEPTH = 8


class _ObjectScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else pickle.loads(self.value.as_py())


class _ObjectArray(pa.ExtensionArray):  # type: ignore[misc]
    def to_pylist(self, **options: Any) -> list[Any]:
        return [cell and pickle.loads(cell) for cell in self.storage.to_pylist()]

    def to_numpy(self, *args: Any, **options: Any) -> Any:
        return np.fromiter(self.to_pylist(), object, len(self))


class Objects(pa.ExtensionType):  # type: ignore[misc]
    """A column of any values. A null cell means that the row lacks the column; None is a value like any other."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "samestep.objects")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> "Objects":
        return cls()

    def __arrow_ext_class__(self) -> type:
        return _ObjectArray

    def __arrow_ext_scalar_class__(self) -> type:
        return _ObjectScalar


OBJECTS = Objects()
ABSENT = object()
"""In place of a value, for a row that lacks the column."""


def is_objects(column: Any) -> bool:
    """For an array or a field."""
    return isinstance(column.type, Objects)


def objects(values: list[Any]) -> pa.Array:
    cells = [None if value is ABSENT else pickle.dumps(value, 5) for value in values]
    return OBJECTS.wrap_array(pa.array(cells, pa.large_binary()))


def exact(values: list[Any]) -> pa.Array:
    """An array that gives back these very values."""
    array = plain(values)
    return objects(values) if array is None else array


def plain(values: list[Any]) -> pa.Array | None:
    """The array for values that all have one shape, such as text, token lists or chat messages. None for others."""
    with suppress(pa.ArrowException, KeyError, OverflowError, TypeError, ValueError):
        return pa.array(values, _type_of(values, _MAX_DEPTH))
    return None


def as_numbers(column: Any) -> Any:
    """A column of objects in Arrow's type for them, if they are numbers or lists of numbers. Others stay as they are.

    Where integers and floats mix, all become floats, as they do in a tensor.
    """
    # The first few values rule out most columns, which then need not be unpickled.
    if is_objects(column) and _innermost_types(column[:4].to_pylist()) <= {int, float}:
        values = column.to_pylist()
        if set() < _innermost_types(values) <= {int, float}:
            with suppress(pa.ArrowException, OverflowError):
                return pa.chunked_array([pa.array(values)])
    return column


def _type_of(values: list[Any], depth: int) -> pa.DataType:
    """Raises where the values differ in type, or dicts in their keys. Arrow's own inference would convert them."""
    (kind,) = _types(values) or {NoneType}
    if kind is list and depth:
        return pa.list_(_type_of(_items(values), depth - 1))
    if kind is dict and depth:
        dicts = [value for value in values if value is not None]
        (keys,) = set(map(tuple, dicts))
        return pa.struct({key: _type_of([each[key] for each in dicts], depth - 1) for key in keys})
    return _ARROW_TYPES[kind]


def _innermost_types(values: list[Any]) -> set[type]:
    return _innermost_types(_items(values)) if (kinds := _types(values)) == {list} else kinds


def _types(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {NoneType}


def _items(lists: list[Any]) -> list[Any]:
    return list(chain.from_iterable(filter(None, lists)))
