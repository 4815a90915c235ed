"""Follows each row from its place in a file through the steps of a pipeline."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samestep.order.arrays import Ints
from samestep.rows.sizes import value_bytes
from samestep.sources import Piece, Trace, Visit

_NUMBERED = "row"


def numbered(read: Callable[[Any], Iterator[Piece]], visit: Visit, mark: Any) -> Iterator[Piece]:
    """A reader's pieces with their rows' numbers, which its marks then carry. Marks of format 1 lack them."""
    mark, first = (mark, 0) if mark is not None else visit.origin or (None, 0)
    is_numbered = isinstance(mark, list) and mark[0] == _NUMBERED
    number, inner = mark[1:] if is_numbered else (0 if mark is None else None, mark)
    for rows, after, trace in read(inner):
        length, reach = trace[:2] if trace else (value_bytes(rows) + 1, None)
        if number is None:
            yield Piece(rows, after, Trace(length, reach))
            continue
        trace = Trace(length, reach, np.arange(number, number + len(rows)), number, [mark, number], len(rows))
        piece, skipped = Piece(rows, mark := [_NUMBERED, number + len(rows), after], trace), max(first - number, 0)
        number += len(rows)
        if skipped < len(rows) or not skipped:
            yield piece._replace(rows=rows[skipped:], trace=piece.trace_of(skipped, len(rows) - skipped))


def joined_trace(traces: list[Trace | None]) -> Trace | None:
    known = [trace for trace in traces if trace]
    if len(known) < len(traces) or len(known) < 2:
        return traces[0] if len(traces) == 1 else None
    numbers = [trace.numbers for trace in known if trace.numbers is not None]
    joined = np.concatenate(numbers) if len(numbers) == len(known) else None
    length, stored_rows = math.fsum(trace.length for trace in known), sum(trace.stored_rows for trace in known)
    return known[0]._replace(length=length, reach=known[-1].reach, numbers=joined, stored_rows=stored_rows)


def trace_after(trace: Trace | None, count: int, kept: Ints | None) -> Trace | None:
    """The trace of the `count` rows that a step has made. A filter tells which ones it has `kept`."""
    if trace is None or trace.numbers is None or count == len(trace.numbers):
        return trace
    return trace._replace(numbers=trace.numbers[kept] if kept is not None and len(kept) == count else None)
