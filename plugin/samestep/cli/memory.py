"""Estimates the memory that a rank needs for a streamed source, from the first rows of a few of its units."""

import math
import pickle
import tracemalloc
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from samestep.feeds.feed import SourcePlan
from samestep.feeds.stream.pacing import round_bytes
from samestep.rows.sizes import value_bytes
from samestep.runtime.faults import read_error
from samestep.sources import PIECE_BYTES, Stream, Visit

_MEASURED_UNITS = 4


class Footprint(NamedTuple):
    lane_bytes: int
    """What an open unit holds: its read buffers and decoded rows."""
    row_bytes: int
    round_bytes: int

    def of_rank(self, lane_shares: list[float], ranks: int) -> int:
        """A rank holds its lanes' part of this round and of the next, and its share of a round as sent and received."""
        return round(len(lane_shares) * self.lane_bytes + 2 * self.round_bytes * (sum(lane_shares) + 1 / ranks))


def measure(plan: SourcePlan, shuffle_buffer: int | None, *, skip_bad_units: bool) -> Footprint:
    """The mean over units from all over the source. Without `shuffle_buffer`, bytes bound nothing, as in format 1."""
    stream, found = plan.stream, []
    for unit in range(0, stream.units, -(-stream.units // _MEASURED_UNITS)):
        try:
            found.append(_open(stream, Visit(unit, piece_bytes=shuffle_buffer and PIECE_BYTES), plan.plan.piece_rows))
        except Exception as error:
            if not skip_bad_units:
                raise read_error(stream.unit_name(unit), error, "Repair the data, or set skip_bad_units.") from None
    held, sizes, values, rows = map(fmean, zip(*[each for each in found if each[-1]] or [(0, 0, 0, 1)], strict=True))
    most = round_bytes(plan.round_rows, shuffle_buffer) / max(values / rows, 1) if shuffle_buffer else math.inf
    lane_bytes = max(round(held), plan.layout.open_bytes())
    return Footprint(lane_bytes, round(sizes / rows), round(min(plan.round_rows, most) * sizes / rows))


def _open(stream: Stream, visit: Visit, size: int) -> tuple[int, int, int, int]:
    """The bytes that are held while a unit is open, and its first rows' bytes in memory, `value_bytes` and number."""
    tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        pieces = stream.visit(visit, None, size=size, pass_index=0)
        rows = next((piece.rows for piece in pieces if len(piece.rows)), [])
        counts = len(pickle.dumps(rows)) if isinstance(rows, list) else rows.nbytes, value_bytes(rows), len(rows)
        # Measure what closing frees, because opening may also import modules and fill caches.
        opened = _allocated()
        del pieces, rows
        return max(opened - _allocated(), 0), *counts
    finally:
        if not tracing:
            tracemalloc.stop()


def _allocated() -> int:
    return int(pa.total_allocated_bytes()) + tracemalloc.get_traced_memory()[0]
