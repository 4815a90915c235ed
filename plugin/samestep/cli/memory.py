"""Estimates the memory that a rank needs for a streamed source, from the first rows of a few of its units."""

import pickle
import tracemalloc
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from samestep.feeds.feed import SourcePlan
from samestep.runtime.faults import read_error
from samestep.sources import Stream

_MEASURED_UNITS = 4
_MOST_PIECE_ROWS = 1024


class Footprint(NamedTuple):
    lane_bytes: int
    """What an open unit holds: its read buffers and decoded rows."""
    row_bytes: int

    def of_rank(self, plan: SourcePlan, lanes: int, ranks: int) -> int:
        """A rank holds its lanes' part of this round and of the next, and its share of a round as sent and received."""
        rows = 2 * plan.round_rows * (lanes / plan.lanes + 1 / ranks)
        return round(lanes * self.lane_bytes + rows * self.row_bytes)


def measure(plan: SourcePlan, *, skip_bad_units: bool) -> Footprint:
    """The mean over units from all over the source."""
    stream, size = plan.stream, min(plan.round_rows // plan.lanes, _MOST_PIECE_ROWS)
    found = []
    for unit in range(0, stream.units, -(-stream.units // _MEASURED_UNITS)):
        try:
            found.append(_open(stream, unit, size))
        except Exception as error:
            if not skip_bad_units:
                raise read_error(stream.unit_name(unit), error, "Repair the data, or set skip_bad_units.") from None
    held, sizes, rows = zip(*[each for each in found if each[2]] or [(0, 0, 1)], strict=True)
    return Footprint(round(fmean(held)), round(sum(sizes) / sum(rows)))


def _open(stream: Stream, unit: int, size: int) -> tuple[int, int, int]:
    """The bytes that are held while a unit is open, and the bytes and the number of its first rows."""
    tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        pieces = stream.read(unit, None, size=size, pass_index=0)
        rows = next((piece.rows for piece in pieces if len(piece.rows)), [])
        counts = len(pickle.dumps(rows)) if isinstance(rows, list) else rows.nbytes, len(rows)
        # Measure what closing frees, because opening may also import modules and fill caches.
        opened = _allocated()
        del pieces, rows
        return max(opened - _allocated(), 0), *counts
    finally:
        if not tracing:
            tracemalloc.stop()


def _allocated() -> int:
    return int(pa.total_allocated_bytes()) + tracemalloc.get_traced_memory()[0]
