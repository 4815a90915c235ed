"""Counts, cuts and joins the pieces that parts give."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from samestep.errors import DataError
from samestep.rows import Rows
from samestep.rows.sizes import value_bytes
from samestep.rows.tables import concat
from samestep.runtime.faults import is_damage
from samestep.runtime.progress import catching_up
from samestep.sources import Piece, Trace, Visit
from samestep_adapters.datasets.parts import Part
from samestep_adapters.datasets.parts.traces import joined_trace


def compact(runs: Sequence[Rows]) -> Rows:
    """Many short runs as one. A table of one chunk per row would slow down all that follows."""
    rows = concat(runs)
    return rows if isinstance(rows, list) else rows.combine_chunks()


def counted(runs: Iterable[Rows], mark: int | None) -> Iterator[Piece]:
    """Pieces for a source that cannot seek. The mark counts rows, and a resume reads and drops that many."""
    count = 0
    with catching_up(mark or 0, " rows") as report:
        for rows in runs:
            start, count = count, count + len(rows)
            report(count)
            if count > (mark or 0):
                yield Piece(rows[max((mark or 0) - start, 0) :], count)


@contextmanager
def never_skipped(step: str) -> Iterator[None]:
    """Turns damage into an error that `skip_bad_units` does not skip, for a unit that is made of several files."""
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise DataError(
            f"{type(error).__name__}: {error}\nskip_bad_units cannot leave this out: {step} puts good rows from "
            "elsewhere into the same unit, and they would be lost too. Repair the file, or do without that step."
        ) from None


class RowReader:
    """Takes any number of rows from pieces. Its mark is that of the last whole piece, and the rows taken since."""

    def __init__(self, read: Callable[[Any], Iterator[Piece]], mark: Any) -> None:
        self._before: Any = mark[0] if mark else None
        self._used: int = mark[1] if mark else 0
        self._pieces = read(self._before)
        self._piece: Piece | None = None
        self.traces: list[Trace | None] | None = None
        """If this is a list, it gets the trace of all that is taken."""

    @property
    def mark(self) -> list[Any]:
        return [self._before, self._used]

    def has_rows(self) -> bool:
        while self._piece is None:
            if (piece := next(self._pieces, None)) is None:
                return False
            self._piece = piece
            self._advance(piece, 0)
        return True

    def take(self, count: int, *, whole_pieces: bool = False) -> Rows:
        """The next `count` rows. With `whole_pieces` the last piece is not cut."""
        return concat(list(self.runs(count, whole_pieces=whole_pieces)))

    def runs(self, count: int, most_bytes: float = math.inf, *, whole_pieces: bool = False) -> Iterator[Rows]:
        """What `take` gives, piece by piece. It ends early at the row that brings it to `most_bytes`."""
        while count > 0 and most_bytes > 0 and self.has_rows():
            assert self._piece is not None
            rows = self._piece.rows[self._used : None if whole_pieces else self._used + count]
            if most_bytes < math.inf:
                if (size := value_bytes(rows)) >= most_bytes:
                    rows = rows[: _count_to_reach(rows, size, most_bytes)]
                most_bytes -= size
            self._advance(self._piece, len(rows))
            yield rows
            count -= len(rows)

    def _advance(self, piece: Piece, count: int) -> None:
        if self.traces is not None and (count or not len(piece.rows)):
            self.traces.append(piece.trace_of(self._used, count))
        self._used += count
        if self._used >= len(piece.rows):
            self._before, self._used, self._piece = piece.mark, self._used - len(piece.rows), None


def _count_to_reach(rows: Rows, size: int, wanted_bytes: float) -> int:
    """How many of some rows of this size it takes to get so many bytes. The first guess is right for even rows."""
    guess = math.ceil(len(rows) * wanted_bytes / size)
    if value_bytes(rows[: guess - 1]) < wanted_bytes and (
        guess == len(rows) or value_bytes(rows[:guess]) >= wanted_bytes
    ):
        return guess
    return bisect_left(range(len(rows)), wanted_bytes, key=lambda count: value_bytes(rows[:count]))


def row_reader(part: Part, mark: Any, size: int, seed: int) -> RowReader:
    """For a part that has one unit."""
    return RowReader(lambda inner: part.read(Visit(0), inner, size, seed), mark)


def cut(read: Callable[[Any], Iterator[Piece]], mark: Any, size: int, most_bytes: int | None = None) -> Iterator[Piece]:
    """A reader's rows in pieces of exactly `size`, but for the last and for those that reach `most_bytes`."""
    reader = RowReader(read, mark)
    reader.traces = []
    for runs in gathered(lambda: reader.runs(size, most_bytes or math.inf)):
        if not len(rows := concat(runs)):
            return
        traces, reader.traces = reader.traces, []
        yield Piece(rows, reader.mark, joined_trace(traces))


def gathered(next_items: Callable[[], Iterable[Any]]) -> Iterator[list[Any]]:
    """One list for each call of `next_items`, until one is empty. Damage is raised after the items before it."""
    while True:
        items: list[Any] = []
        try:
            items.extend(next_items())
        except Exception as error:
            if items and is_damage(error):
                yield items
            raise
        if not items:
            return
        yield items
