"""The size of rows. It bounds a round, and so decides the order: it depends on values and not on how they are held.

Text counts its UTF-8 bytes, a number 4, and a decoded image one for each pixel and band. A row's own address counts
nothing, so that the files may move.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.rows import Rows
from samestep.rows.objects import is_objects

_NUMBER_BYTES, _MAX_DEPTH, _ADDRESS = 4, 8, "__url__"
_OFFSETS = {pa.string(): np.int32, pa.binary(): np.int32, pa.large_string(): np.int64, pa.large_binary(): np.int64}


def value_bytes(rows: Rows) -> int:
    if isinstance(rows, list):
        return _of_values(rows, _MAX_DEPTH)
    columns = (column for name, column in zip(rows.column_names, rows.columns, strict=True) if name != _ADDRESS)
    return sum(_of_array(chunk) for column in columns for chunk in column.chunks)


def _of_array(array: pa.Array) -> int:
    kind, count = array.type, int(len(array) - array.null_count)
    if not count:
        return 0
    if pa.types.is_primitive(kind):
        return _NUMBER_BYTES * count
    if pa.types.is_struct(kind):
        return sum(map(_of_array, array.flatten()))
    if pa.types.is_map(kind):
        return _of_array(array.cast(pa.list_(array.values.type)))
    if pa.types.is_list(kind) and not array.null_count:
        start, stop = _bounds(array, np.int32)
        values = array.values
        if pa.types.is_primitive(values.type) and not values.null_count:
            return _NUMBER_BYTES * (stop - start)
        return _of_array(values[start:stop])
    if pa.types.is_nested(kind) and hasattr(array, "flatten"):
        return _of_array(array.flatten())
    if isinstance(array, pa.ExtensionArray):
        return _of_values(array.to_pylist(), _MAX_DEPTH) if is_objects(array) else _of_array(array.storage)
    if kind in _OFFSETS:
        start, stop = _bounds(array.drop_null() if array.null_count else array, _OFFSETS[kind])
        return stop - start
    return _of_values(array.to_pylist(), _MAX_DEPTH)


def _bounds(array: pa.Array, offset_type: Any) -> tuple[int, int]:
    """Where an array's values begin and end."""
    offsets: Any = np.frombuffer(array.buffers()[1], offset_type, array.offset + len(array) + 1)
    return int(offsets[array.offset]), int(offsets[-1])


def _of_values(values: list[Any], depth: int) -> int:
    """Values of one type are measured together, which is many times faster than one by one."""
    kinds = set(map(type, values))
    if len(kinds) != 1:
        return sum(_of_values([value for value in values if type(value) is kind], depth) for kind in kinds)
    (kind,) = kinds
    if kind is type(None) or not depth:
        return 0
    if issubclass(kind, str):
        return sum(len(text) if text.isascii() else len(text.encode(errors="surrogatepass")) for text in values)
    if issubclass(kind, bytes | bytearray):
        return sum(map(len, values))
    if issubclass(kind, Mapping):
        return _of_values([item for value in values for name, item in value.items() if name != _ADDRESS], depth - 1)
    if issubclass(kind, list | tuple):
        # A list that begins and ends with a number is taken for a list of numbers, such as tokens.
        others = [each for each in values if each and not (_is_number(each[0]) and _is_number(each[-1]))]
        numbers = sum(map(len, values)) - sum(map(len, others))
        return _NUMBER_BYTES * numbers + _of_values(list(chain.from_iterable(others)), depth - 1)
    if hasattr(kind, "getbands"):
        return sum(image.width * image.height * len(image.getbands()) for image in values)
    if hasattr(kind, "shape") and hasattr(kind, "dtype"):
        return _NUMBER_BYTES * sum(int(np.prod(value.shape)) for value in values)
    return _NUMBER_BYTES * len(values)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
