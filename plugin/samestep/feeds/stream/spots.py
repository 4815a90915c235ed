"""Reads a unit near some of its stored bytes, or a whole extent, for an estimate of a source's size."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple

from samestep.errors import ConfigError
from samestep.feeds.stream.tallies import Tallier, Tally, work_of
from samestep.order.keys import key
from samestep.runtime.faults import is_damage
from samestep.runtime.heads import Head, reading_head
from samestep.runtime.progress import tick
from samestep.runtime.seeding import seed_generators
from samestep.sources import PIECE_BYTES, Piece, Visit

_GROUP_WORK, _HEAD_BYTES, _INDEXED_ROWS = 4 << 20, 1 << 20, 32
_PIECE_ROWS = 512
MOST_WORK = 256 << 20
"""For an estimate, no more than this is read of a unit that tells nothing about its size."""


class Spot(NamedTuple):
    """What was found around one point. The `tally` is that of `span` stored bytes, or rows of indexed data."""

    tally: Tally
    span: float
    is_traced: bool = False
    """True if the tallies' `stored` add up to the size of the source."""
    unseen: float = 0
    """The share of the file or row group that lies after what could be read."""


class Spots:
    def __init__(self, tallier: Tallier, is_indexed: bool) -> None:
        self._tallier, self._reading, self._is_indexed = tallier, tallier.reading, is_indexed

    def around(self, unit: int, size: int, points: list[int], window: int, quota: float) -> list[Spot]:
        """A spot for each of these bytes of a unit.

        Of a file of lines a spot holds a `window` of bytes. `quota` is what may be tokenized for one spot.
        """
        layout = self._reading.layout
        if self._is_indexed:
            # The rows of a unit are shuffled, so its first ones stand for all.
            tally = self._tally(Visit(unit), quota * len(points), pieces=len(points))
            return [Spot(tally, tally.stored)] * len(points)
        borders = layout.borders(unit) if layout.is_divisible(unit) else ()
        if not borders:
            return [self._head(unit, size, len(points), quota * len(points))] * len(points)
        if isinstance(borders, range):
            starts = [point - point % window for point in points]
            ranges = Counter((start, min(start + window, size)) for start in starts)
        else:
            ends = [*borders, size]
            ranges = Counter((ends[(after := bisect_right(borders, point)) - 1], ends[after]) for point in points)
        # Opening a huge row group may decode all of it, and then it is as cheap to count it all.
        spots, group_work = [], max(_GROUP_WORK, layout.open_bytes() // 2)
        for (start, stop), count in ranges.items():
            most = math.inf if isinstance(borders, range) else count * group_work
            tally = self._tally(Visit(unit, start, stop), quota * count, most)
            seen = min(tally.stored / (stop - start), 1) if tally.work >= most and tally.stored else 1
            spots += [Spot(tally, seen * (stop - start), isinstance(borders, range), 1 - seen)] * count
        return spots

    def whole(self, visit: Visit, quota: float, most_work: float) -> Tally:
        tally = self._tally(visit, quota, most_work)
        if tally.work >= most_work:
            raise self._too_long(visit.unit)
        return tally

    def _head(self, unit: int, size: int, points: int, quota: float) -> Spot:
        """Rows and compressed blocks are cut off at a head's end. That cancels in the difference of two heads."""
        if not ((files := self._reading.layout.files) and files[unit].size):
            return Spot(self.whole(Visit(unit), quota, MOST_WORK), size)
        seed, longer = key(unit, "head"), points * _HEAD_BYTES
        longer += seed % (longer // 4)
        while 2 * longer < size:
            shorter = longer // 8 + (seed >> 32) % (longer // 8)
            with reading_head(shorter) as head:
                before = sum(len(piece.rows) for piece in self._pieces(Visit(unit), MOST_WORK, head))
            if not head.was_cut:
                break
            with reading_head(longer) as head:
                pieces = _after(self._pieces(Visit(unit), math.inf, head), before)
                tally = self._tallier.tally(pieces, quota, seed)
            if tally.work and head.was_cut:
                return Spot(tally, longer - shorter, unseen=1 - longer / size)
            if (longer := 4 * longer) > MOST_WORK:  # A file that is one JSON array gives no row before its end.
                raise self._too_long(unit)
        else:
            return Spot(self.whole(Visit(unit), quota, math.inf), size)
        return Spot(self.whole(Visit(unit), quota, MOST_WORK), size)

    def _tally(self, visit: Visit, quota: float, most_work: float = math.inf, pieces: int | None = None) -> Tally:
        return self._tallier.tally(islice(self._pieces(visit, most_work), pieces), quota, key(*visit[:2], "rows"))

    def _pieces(self, visit: Visit, most_work: float, head: Head | None = None) -> Iterator[Piece]:
        stream, work, size = self._tallier.stream, 0, _INDEXED_ROWS if self._is_indexed else _PIECE_ROWS
        if not self._reading.stream.pure:
            seed_generators(key(*visit[:2], "size"))
        pieces = stream.visit(visit._replace(piece_bytes=PIECE_BYTES), None, size=size, pass_index=0)
        try:
            for piece in pieces:
                tick()
                yield piece
                if (work := work + work_of(piece)) >= most_work:
                    return
        except Exception as error:
            if not ((head and head.was_cut) or (self._reading.settings.skip_bad_units and is_damage(error))):
                raise
        finally:
            getattr(pieces, "close", nullcontext)()

    def _too_long(self, unit: int) -> ConfigError:
        return ConfigError(
            f"The size of {self._reading.name!r} cannot be estimated: {self._reading.stream.unit_name(unit)} goes on "
            f"after {MOST_WORK >> 20} MiB, and does not tell how much is left. Give the source a number as its weight. "
            "If it has an end, `samestep plan --exact` counts it."
        )


def _after(pieces: Iterator[Piece], rows: int) -> Iterator[Piece]:
    for piece in pieces:
        if rows <= len(piece.rows):
            yield Piece(piece.rows[rows:], None, piece.trace)
        rows = max(rows - len(piece.rows), 0)
