"""Reads one extent piece by piece from a cursor on, through retries and damage."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from samestep.errors import Changed, SamestepError
from samestep.feeds.stream.held_runs import without_held
from samestep.feeds.stream.reading import Reading
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.runtime.faults import is_damage, retrying
from samestep.runtime.progress import catching_up, tick
from samestep.runtime.seeding import seed_generators
from samestep.sources import Piece, Stream, Trace, Visit
from samestep.state.rounds import Cursor, Held


class Failure(Exception):
    """Carries an error that needs no more explaining."""

    def __init__(self, error: SamestepError) -> None:
        self.error = error


class Task(NamedTuple):
    """What to read, and what decides the pieces and their random draws."""

    stream: Stream
    visit: Visit
    pass_index: int
    piece_rows: int
    seed_parts: list[int | str]
    held: Held | None = None


class OpenExtent:
    def __init__(self, reading: Reading, task: Task, cursor: Cursor) -> None:
        self._settings, self.task, self.cursor = reading.settings, task, cursor
        self._pieces: Iterator[Piece] | None = None
        self._piece: Piece | None = None
        self._next_piece = self._piece_end = 0  # The number of the next piece, and the row at which it begins.
        self._row_by_row = False

    def piece(self) -> Piece | None:
        """The piece that the cursor stands in, or None at the end. Damage is raised only when it is certain."""
        if self._piece is None and not self._reach_cursor() and self._piece_end < self.cursor.row:
            names = [self.task.stream.unit_name(self.task.visit.unit)]
            raise Failure(changed_error(names, f"{self.cursor.row} rows", self._piece_end))
        return self._piece

    @property
    def taken(self) -> int:
        """How many rows of the piece lie before the cursor."""
        assert self._piece is not None
        return len(self._piece.rows) - (self._piece_end - self.cursor.row)

    def take(self, count: int) -> Rows:
        """The piece's next rows."""
        assert self._piece is not None
        (rows, _, trace), start = self._piece, self.taken
        number = None if trace is None or trace.numbers is None else int(trace.numbers[start + count - 1]) + 1
        self.cursor = self.cursor._replace(row=self.cursor.row + count, number=number)
        return rows if count == len(rows) else rows[start : start + count]

    def finish_piece(self) -> None:
        assert self._piece is not None
        mark, self._piece = self._piece.mark, None
        done, row, *before, _, number, reach, restart = self.cursor
        # A resume reads whole pieces again, so it needs a mark between two of those.
        if mark is not None and not self._row_by_row:
            before = [self._next_piece, self._piece_end, mark]
        self.cursor = Cursor._make([done, row, *before, self._next_piece, number, reach, restart])

    def close(self) -> None:
        pieces, self._pieces, self._piece = self._pieces, None, None
        if close := getattr(pieces, "close", None):
            close()

    def _reach_cursor(self) -> bool:
        attempt = partial(retrying, self._read_to_cursor, self._settings.read_retries)
        if self._settings.skip_bad_units and not self._row_by_row:
            # A connection that is cut can look like a file that is cut off, but not twice.
            for _ in range(2):
                try:
                    return attempt()
                except Exception as error:
                    if not is_damage(error):
                        raise
            # The piece that fails may begin with good rows.
            self._row_by_row = self.cursor.mark is None or self.task.stream.marks_fit_any_size
        return attempt()

    def _read_to_cursor(self) -> bool:
        behind = self.cursor.row, self.cursor.pieces_done
        try:
            tick()
            with catching_up(self.cursor.row, " rows") as report:
                while (piece := self._next()) and (self._piece_end, self._next_piece) <= behind:
                    report(self._piece_end)
                report(self._piece_end)
        except Exception:
            self.close()
            raise
        self._piece = piece
        if piece:
            trace = piece.trace or Trace(0)
            self.cursor = self.cursor._replace(reach=trace.reach, restart=trace.restart)
        return piece is not None

    def _next(self) -> Piece | None:
        stream, visit, pass_index, piece_rows, seed_parts, held = self.task
        if self._pieces is None:
            self._next_piece, self._piece_end = self.cursor.piece, self.cursor.mark_row
        if not stream.pure:
            seed_generators(key(*seed_parts, self._next_piece))
        if self._pieces is None:
            size = 1 if self._row_by_row else piece_rows
            self._pieces = iter(stream.visit(visit, self.cursor.mark, size=size, pass_index=pass_index))
            if held:
                self._pieces = without_held(stream, visit, held, self._pieces, self.cursor.mark)
        if piece := next(self._pieces, None):
            if stream.decodes and self._settings.skip_bad_units and len(piece.rows):
                stream.to_rows(piece.rows)  # Once a row has its place in a step, it is too late to skip it.
            self._next_piece += 1
            self._piece_end += len(piece.rows)
        return piece


def changed_error(names: list[str], saved: object, found: object) -> Changed:
    return Changed(
        f"The rows of {', '.join(list(dict.fromkeys(names))[:10])} are not those that the state was saved with: "
        f"expected {saved}, found {found}. The data or a transform has changed, or a transform draws from a generator "
        "of its own."
    )
