"""Short digests of rows. They are saved in states, so they depend on values and not on how those are held."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from samestep.rows import Rows
from samestep.rows.columns import is_untyped
from samestep.rows.objects import is_objects, plain
from samestep.rows.spans import is_list, is_number, list_parts, number_lists
from samestep.rows.tables import columns_of, whole

_MAX_DEPTH = 8


def digest(rows: Rows) -> str:
    """Eight hex digits. Numbers are cut to 32 bits, so that a wider type or a tensor format changes nothing."""
    hasher = xxhash.xxh3_64(str(len(rows)).encode())
    if isinstance(rows, list):
        _add_values(hasher, rows, 0)
    elif len(rows):
        for field, column in sorted(zip(rows.schema, rows.columns, strict=True), key=lambda pair: pair[0].name):
            # A sample decides whether a JSON key that these rows lack is a column, and samples differ after a move.
            if not (column.null_count == len(column) and (is_untyped(field) or is_objects(field))):
                hasher.update(field.name.encode())
                _add_column(hasher, column)
    return hasher.hexdigest()[:8]


def _add_numbers(hasher: xxhash.xxh3_64, values: Any) -> None:
    if values.dtype.kind in "biu":
        hasher.update(np.ascontiguousarray(values, "<i4").data)
        return
    with np.errstate(all="ignore"):
        hasher.update(np.ascontiguousarray(values, {"f": "<f4", "c": "<c8"}.get(values.dtype.kind, "<i4")).data)


def _add_column(hasher: xxhash.xxh3_64, column: pa.ChunkedArray) -> None:
    if is_objects(column):
        if (array := plain(values := column.to_pylist())) is None:
            hasher.update(ascii(values).encode())
        else:
            _add_array(hasher, whole(array))
    elif (parts := number_lists(column)) is None:
        _add_array(hasher, whole(column))
    else:  # The same, without copying the chunks together.
        for _, lengths in parts:
            _add_numbers(hasher, lengths)
        for numbers, _ in parts:
            _add_numbers(hasher, numbers.to_numpy(zero_copy_only=False))


def _add_array(hasher: xxhash.xxh3_64, array: pa.Array) -> None:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if array.null_count:
        _add_numbers(hasher, array.is_valid().to_numpy(zero_copy_only=False))
        array = array.drop_null()
    kind = array.type
    if not len(array):
        return
    if is_number(kind):
        _add_numbers(hasher, array.to_numpy(zero_copy_only=False))
    elif pa.types.is_temporal(kind) and kind.bit_width in (32, 64):
        _add_array(hasher, array.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    elif is_list(kind):
        values, lengths = list_parts(array)
        _add_numbers(hasher, lengths)
        _add_array(hasher, values)
    elif pa.types.is_struct(kind):
        for name in sorted(field.name for field in kind):
            hasher.update(name.encode())
            _add_array(hasher, array.field(name))
    elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        _, offsets, data = array.buffers()
        width: Any = np.int32 if kind in (pa.string(), pa.binary()) else np.int64
        offsets = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
        _add_numbers(hasher, np.diff(offsets))
        hasher.update(memoryview(data or b"")[offsets[0] : offsets[-1]])
    else:
        hasher.update("\0".join(map(str, array.to_pylist())).encode())


def _add_values(hasher: xxhash.xxh3_64, values: list[Any], depth: int) -> None:
    """Python values, column by column as in a table."""
    if not values or depth > _MAX_DEPTH:
        return
    kinds = set(map(type, values))
    if (columns := columns_of(values)) is not None:
        for name in sorted(columns, key=str):
            hasher.update(str(name).encode(errors="replace"))
            _add_values(hasher, columns[name], depth + 1)
    elif all(issubclass(kind, tuple) for kind in kinds) and len(set(map(len, values))) == 1:
        for column in zip(*values, strict=True):
            _add_values(hasher, list(column), depth + 1)
    elif any(issubclass(kind, torch.Tensor) for kind in kinds):
        _add_values(hasher, [_to_numpy(value) for value in values], depth + 1)
    elif all(issubclass(kind, np.ndarray) for kind in kinds) and not any(value.ndim for value in values):
        _add_values(hasher, [value.item() for value in values], depth + 1)
    else:
        try:
            if any(issubclass(kind, set | frozenset) for kind in kinds):
                raise TypeError("a set has no order")
            array = whole(pa.array(values))
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            for value in values:
                _add_object(hasher, value, depth + 1)
        else:
            _add_array(hasher, array)


def _add_object(hasher: xxhash.xxh3_64, value: Any, depth: int) -> None:
    """One value that Arrow has no type for."""
    if isinstance(value, str | bytes | int | float):
        hasher.update(ascii(value).encode())
    elif isinstance(value, Mapping):
        _add_values(hasher, [value], depth)
    elif isinstance(value, list | tuple):
        _add_values(hasher, list(value), depth)
    elif isinstance(value, set | frozenset):
        hasher.update("".join(sorted(digest([item]) for item in value)).encode())
    elif hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            _add_numbers(hasher, array)
        else:
            _add_values(hasher, array.ravel().tolist(), depth)
    elif public := {name: item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"}:
        _add_values(hasher, [public], depth)


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dense = value if value.layout == torch.strided else value.to_dense()
    return (dense.float() if dense.is_floating_point() else dense).numpy(force=True)
