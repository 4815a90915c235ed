"""Saves the good rows of a piece in which a step meets damage, such as an image that cannot be decoded."""

from collections.abc import Callable, Iterator
from typing import Any

from samestep.rows import Rows
from samestep.runtime.faults import is_damage
from samestep.sources import Piece, Trace


class CutShort(Exception):
    """A step has met `damage`, after it had made `rows`."""

    def __init__(self, rows: Rows, damage: Exception) -> None:
        self.rows, self.damage = rows, damage
        self.trace: Trace | None = None


def count_good(change: Callable[[Rows], Any], rows: Rows) -> int:
    """How many rows come before the first that `change` fails on. It must run no user code, as it runs again here."""
    for count in range(len(rows)):
        try:
            change(rows[count : count + 1])
        except Exception:
            return count
    return len(rows)


def changed_until_damage(change: Callable[[Rows], Rows], rows: Rows) -> Rows:
    try:
        return change(rows)
    except Exception as error:
        if not is_damage(error):
            raise
        good = count_good(change, rows)
        raise CutShort(change(rows[:good]) if good else [], error) from None


def salvaged(read: Callable[[Any], Iterator[Piece]], mark: Any) -> Iterator[Piece]:
    """The pieces of `read`. If that raises `CutShort`, the good rows come as a last piece before the error.

    That piece's mark is a dict, unlike any other: the mark before those rows, and their number.
    """
    before, skip = (mark["before"], mark["rows"]) if isinstance(mark, dict) else (mark, 0)
    try:
        for piece in read(before):
            before = piece.mark
            if len(piece.rows) > skip or not skip:
                yield _without_first(piece, skip)
            skip = max(skip - len(piece.rows), 0)
        return
    except CutShort as cut_short:
        rows, damage, trace = cut_short.rows, cut_short.damage, cut_short.trace
    if len(rows) > skip:
        yield _without_first(Piece(rows, {"before": before, "rows": len(rows)}, trace), skip)
    raise damage


def _without_first(piece: Piece, count: int) -> Piece:
    return Piece(piece.rows[count:], piece.mark, piece.trace_of(count, len(piece.rows) - count)) if count else piece
