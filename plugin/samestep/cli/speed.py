"""How fast one reader gives a source's rows on this machine."""

import time
from contextlib import suppress

from samestep.errors import DataError
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.tallies import Tallier
from samestep.sources import Visit

_UNITS, _SECONDS_PER_UNIT, _PIECE_ROWS, _PIECE_BYTES = 4, 0.1, 256, 128 << 10


def speed(reading: Reading) -> tuple[float, float]:
    """Rows and tokens a second, from the starts of a few units."""
    stream, tallier = reading.stream, Tallier(reading)
    rows = tokens = seconds = 0.0
    for unit in range(0, stream.units, -(-stream.units // _UNITS)):
        start = time.perf_counter()
        visit = Visit(unit, piece_bytes=_PIECE_BYTES)
        with suppress(DataError):  # The estimate has reported the damage that is not to be skipped.
            for piece in tallier.stream.visit(visit, None, size=_PIECE_ROWS, pass_index=0):
                tally = tallier.tally([piece], float("inf"), 0)
                rows, tokens = rows + tally.rows, tokens + tally.tokens
                if time.perf_counter() - start > _SECONDS_PER_UNIT:
                    break
        seconds += time.perf_counter() - start
    return rows / seconds, tokens / seconds
