"""Keeps Python values exact in a table: in Arrow's own types where those hold them, and pickled where they do not."""

import pickle
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa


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
    """The array for values that are all text, or integers, floats or booleans, or equally deep lists of them."""
    level = values
    while (kinds := set(map(type, level)) - {NoneType}) == {list}:
        if type(next(chain.from_iterable(filter(None, level)), None)) is int:
            kinds = {int}  # Token lists are long. Arrow refuses other values among them, or gives another type.
            break
        level = list(chain.from_iterable(filter(None, level)))
    if len(kinds) <= 1 and kinds <= {str, int, float, bool}:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            array = pa.array(values)
            if kinds != {int} or "int64" in str(array.type):
                return array
    return None


def as_numbers(column: Any) -> Any:
    """A column of objects in Arrow's type for them, if they are numbers or lists of numbers. Others stay as they are.

    Where integers and floats mix, all become floats, as they do in a tensor.
    """
    if not is_objects(column):
        return column
    level = values = column.to_pylist()
    while (kinds := set(map(type, level)) - {NoneType}) == {list}:
        level = list(chain.from_iterable(filter(None, level)))
    if kinds and kinds <= {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return pa.chunked_array([pa.array(values)])
    return column
