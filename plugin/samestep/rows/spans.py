"""Lists of numbers, such as token rows, that can be picked and cut without copying until a batch is made."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samestep.order.arrays import Ints, offsets_of, ranges
from samestep.rows.objects import as_numbers

_LONG = 64
"""From this mean length on, copying spans one by one beats indexing each value."""
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


class Spans:
    """Span i is `lengths[i]` values of `arrays[chunks[i]]` from `starts[i]` on."""

    __slots__ = ("arrays", "chunks", "lengths", "starts")

    def __init__(self, arrays: list[NDArray[Any]], chunks: Ints, starts: Ints, lengths: Ints) -> None:
        self.arrays, self.chunks, self.starts, self.lengths = arrays, chunks, starts, lengths

    @classmethod
    def of(cls, values: NDArray[Any], lengths: Ints) -> Self:
        """Spans that lie one after another."""
        return cls([values], np.zeros(len(lengths), np.int64), offsets_of(lengths)[:-1], lengths)

    @classmethod
    def prefixes(cls, values: NDArray[Any], lengths: Ints) -> Self:
        """Spans that all start at the first value."""
        zeros = np.zeros_like(lengths)
        return cls([values], zeros, zeros, lengths)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        if lengths.sum() <= _LONG * len(lengths):
            return cls.of(np.concatenate([part.joined() for part in parts]), lengths)
        firsts = offsets_of([len(part.arrays) for part in parts])
        chunks = np.concatenate([part.chunks + first for part, first in zip(parts, firsts, strict=False)])
        starts = np.concatenate([part.starts for part in parts])
        return cls([array for part in parts for array in part.arrays], chunks, starts, lengths)

    def __getitem__(self, which: Ints | slice) -> "Spans":
        return Spans(self.arrays, self.chunks[which], self.starts[which], self.lengths[which])

    def __reduce__(self) -> tuple[Any, ...]:
        return Spans.of, (self.joined(), self.lengths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*{array.dtype for array in self.arrays})

    def cut(self, offsets: Ints, lengths: Ints) -> "Spans":
        """A part of each span."""
        return Spans(self.arrays, self.chunks, self.starts + offsets, lengths)

    def joined(self, dtype: Any = None) -> NDArray[Any]:
        """The spans one after another, in new memory."""
        arrays, lengths = self.arrays, self.lengths.tolist()
        if not lengths or (len(arrays) == 1 and sum(lengths) <= _LONG * len(lengths)):
            return np.asarray(arrays[0][ranges(self.starts, self.lengths)], dtype)
        places = zip(self.chunks.tolist(), self.starts.tolist(), lengths, strict=True)
        return np.concatenate([arrays[chunk][start : start + length] for chunk, start, length in places], dtype=dtype)

    def matrix(self) -> NDArray[Any] | None:
        """A view with a row for each span, if they are equally long and lie one after another in one array."""
        count = len(self.lengths)
        if len(self.arrays) > 1 or not count or (self.lengths != self.lengths[0]).any():
            return None
        width = int(self.lengths[0])
        in_a_row = np.array_equal(self.starts, np.arange(count) * width)
        return self.arrays[0][: count * width].reshape(count, width) if in_a_row else None


def number_lists(column: pa.Array | pa.ChunkedArray) -> list[tuple[pa.Array, Ints]] | None:
    """The `list_parts` of each chunk of a column that holds lists of numbers and no nulls. None for any other."""
    column = as_numbers(column)
    if not is_list(kind := column.type) or not is_number(kind.value_type) or column.null_count or not len(column):
        return None
    parts = [list_parts(chunk) for chunk in (column.chunks if isinstance(column, pa.ChunkedArray) else [column])]
    return None if any(values.null_count for values, _ in parts) else parts


def lengths_of(column: pa.ChunkedArray) -> Ints | None:
    """Those of `spans_of(column)`, at half the cost."""
    return None if (parts := number_lists(column)) is None else np.concatenate([lengths for _, lengths in parts])


def spans_of(column: pa.Array | pa.ChunkedArray) -> Spans | None:
    """The rows of a column that holds lists of numbers and no nulls. None for any other column."""
    if (parts := number_lists(column)) is None:
        return None
    arrays = [values.to_numpy(zero_copy_only=False) for values, _ in parts]
    lengths = np.concatenate([lengths for _, lengths in parts])
    firsts = offsets_of([len(array) for array in arrays])
    if len(arrays) == 1 or firsts[-1] <= _LONG * len(lengths):
        return Spans.of(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), lengths)
    chunks = np.arange(len(parts)).repeat([len(lengths) for _, lengths in parts])
    return Spans(arrays, chunks, offsets_of(lengths)[:-1] - firsts[chunks], lengths)


def list_parts(array: pa.Array) -> tuple[pa.Array, Ints]:
    """The values of a list array without nulls, and each row's length."""
    if isinstance(array.type, pa.FixedSizeListType) or not len(array):
        return array.flatten(), np.full(len(array), getattr(array.type, "list_size", 0))
    offsets = array.offsets.to_numpy()
    first = offsets.item(0)
    return array.values.slice(first, offsets.item(-1) - first), np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)


def list_array(values: NDArray[Any], lengths: Ints, kind: pa.DataType | None = None) -> pa.Array:
    if len(values) >= 2**31:
        return pa.LargeListArray.from_arrays(offsets_of(lengths), values)
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), values, type=kind)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)
