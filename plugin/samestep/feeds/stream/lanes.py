"""Reads blocks of rows from a lane. Lane l of n goes through the units l, l + n, ... of the pass's shuffled queue."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from samestep.errors import DataError, SamestepError, StateError
from samestep.feeds.stream.bad_units import last_rows
from samestep.feeds.stream.documents import documents
from samestep.order.arrays import Ints
from samestep.order.keys import key, permute
from samestep.order.packing import Pack
from samestep.rows import Rows
from samestep.rows.columns import Kinds, agreed, kinds_of
from samestep.rows.digest import digest
from samestep.rows.tables import concat
from samestep.runtime.faults import is_damage, read_error, retrying
from samestep.runtime.progress import catching_up, tick
from samestep.runtime.seeding import borrowing_call, seed_generators
from samestep.sources import Piece, Stream
from samestep.state.loader import BadUnit, Cursor, RowSet

_MAX_PIECE_ROWS = 1024


@dataclass(frozen=True)
class Reading:
    """How one source is read."""

    stream: Stream
    name: str
    seed: int
    shuffle: bool
    lanes: int
    round_rows: int
    read_retries: int
    skip_bad_units: bool = False
    pack: Pack | None = None

    def units_of(self, lane: int, pass_index: int) -> list[int]:
        units = np.arange(lane, self.stream.units, self.lanes)
        if self.shuffle:
            units = permute(units, self.stream.units, key(self.seed, self.name, "units", pass_index))
        return list(units.tolist())

    def of(self, row_set: RowSet) -> "Reading":
        stream = None if row_set == "all" else self.stream.format_1_rows(dropped=row_set == "dropped")
        return self if stream is None else replace(self, stream=stream)


class Request(NamedTuple):
    """A block to read. It says all that is needed, so any process can answer it at any time."""

    source: int
    lane: int
    pass_index: int
    cursor: Cursor
    rows: int
    bad_units: tuple[BadUnit, ...]
    row_set: RowSet = "all"


class Report(NamedTuple):
    """What all ranks learn about a block."""

    runs: list[tuple[int, int, int]]
    """Where the rows come from: a unit, a first row and a count."""
    lengths: Ints | None
    columns: Kinds | None
    is_table: bool
    digest: str
    cursor: Cursor | None
    bad_units: list[BadUnit]
    tally: Counter[str]
    """How many rows packing truncated or left out, under the names that `stats()` gives them."""


class Block(NamedTuple):
    rows: Rows
    report: Report


class Lanes:
    """The lanes that one thread reads. A lane stays open between requests that follow each other."""

    def __init__(self, readings: list[Reading]) -> None:
        self._readings = readings
        self._open: dict[tuple[int, int], _Lane] = {}

    def read(self, request: Request) -> Block | SamestepError:
        """The block. A read error is returned, for the caller to share with all ranks."""
        reading, name = self._readings[request.source], (request.source, request.lane)
        # A lane is put back only after a whole read. An interrupted reader would look like one that has finished.
        lane = self._open.pop(name, None)
        if lane is None or (lane.pass_index, lane.cursor) != (request.pass_index, request.cursor):
            lane = _Lane(reading.of(request.row_set), request)
        try:
            read = partial(lane.read, request.rows, request.bad_units)
            block = read() if reading.stream.pure else borrowing_call(read)
        except BaseException as error:
            lane.close()
            if isinstance(error, _Failure):
                return error.error
            raise
        self._open[name] = lane
        return block

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class _Failure(Exception):
    def __init__(self, error: SamestepError) -> None:
        self.error = error


class _Lane:
    def __init__(self, reading: Reading, request: Request) -> None:
        self._reading = reading
        self.pass_index, self.cursor = request.pass_index, request.cursor
        self._units = reading.units_of(request.lane, request.pass_index)
        self._pieces: Iterator[Piece] | None = None
        self._piece = Piece([])
        self._next_piece = self._piece_end = 0  # The number of the next piece, and the row at which it begins.
        self._row_by_row = False

    def read(self, count: int, known_bad: tuple[BadUnit, ...]) -> Block:
        parts, runs, bad_units = [], [], []
        while count and self.cursor.units_done < len(self._units):
            unit, row = self._units[self.cursor.units_done], self.cursor.row
            wanted = min([count, *(end - row for end in last_rows(known_bad, unit, self.pass_index))])
            try:
                rows = self._next_rows(unit, wanted) if wanted > 0 else None
            except _Failure:
                raise
            except Exception as error:
                if not (self._reading.skip_bad_units and is_damage(error)):
                    raise _Failure(self._explain(unit, error)) from None
                bad_units.append(BadUnit(self.pass_index, unit, row))
                rows = None
            if rows is None:
                self.close()
                self.cursor, self._row_by_row = Cursor(self.cursor.units_done + 1), False
                continue
            parts.append(rows)
            runs.append((unit, row, len(rows)))
            count -= len(rows)
        return self._block(parts, runs, None if count else self.cursor, bad_units)

    def close(self) -> None:
        pieces, self._pieces, self._piece = self._pieces, None, Piece([])
        if close := getattr(pieces, "close", None):
            close()

    def _block(
        self, parts: list[Rows], runs: list[tuple[int, int, int]], cursor: Cursor | None, bad_units: list[BadUnit]
    ) -> Block:
        lengths, tally = None, Counter[str]()
        try:
            tables = [kinds_of(part) or {} for part in parts if len(parts) > 1 and not isinstance(part, list)]
            for found in tables[1:]:
                tables[0] = agreed(tables[0], "its start", found, "a later part")
            rows = concat(parts)
            if self._reading.pack and runs:
                rows, lengths, tally = documents(rows, self._reading.pack)
            columns = kinds_of(rows) if lengths is None or lengths.any() else None
            is_table = not isinstance(rows, list)
            return Block(rows, Report(runs, lengths, columns, is_table, digest(rows), cursor, bad_units, tally))
        except Exception as error:
            place = f"{self._reading.stream.unit_name(runs[0][0])}, from row {runs[0][1]} on"
            if isinstance(error, DataError):
                raise _Failure(DataError(f"In {place}: {error}")) from None
            raise _Failure(read_error(place, error, "Rows must be plain values, arrays or tensors.")) from None

    def _next_rows(self, unit: int, count: int) -> Rows | None:
        """Up to `count` rows from the cursor on, or None at the end of the unit."""
        if not self._reach_cursor(unit):
            if self._piece_end < self.cursor.row:
                raise _Failure(changed_error(self._reading, [unit], f"{self.cursor.row} rows", self._piece_end))
            return None
        start = len(self._piece.rows) - (self._piece_end - self.cursor.row)
        rows = self._piece.rows[start : start + count]
        self.cursor = self.cursor._replace(row=self.cursor.row + len(rows))
        self._keep_mark()
        return rows

    def _reach_cursor(self, unit: int) -> bool:
        """Get the piece that holds the cursor's row, if there is one. Damage is raised only when it is certain."""
        if self._pieces is not None and self.cursor.row < self._piece_end:
            return True
        reading = self._reading
        attempt = partial(retrying, partial(self._read_to_cursor, unit), reading.read_retries)
        if reading.skip_bad_units and not self._row_by_row:
            # A connection that is cut can look like a file that is cut off, but not twice.
            for _ in range(2):
                try:
                    return attempt()
                except Exception as error:
                    if not is_damage(error):
                        raise
            # The piece that fails may begin with good rows.
            self._row_by_row = self.cursor.mark is None or reading.stream.marks_fit_any_size
        return attempt()

    def _read_to_cursor(self, unit: int) -> bool:
        try:
            tick()
            with catching_up(self.cursor.row, " rows") as report:
                while self._pieces is None or self._piece_end <= self.cursor.row:
                    if not self._advance(unit):
                        return False
                    report(self._piece_end)
        except Exception:
            self.close()
            raise
        return True

    def _advance(self, unit: int) -> bool:
        reading = self._reading
        if self._pieces is None:
            self._next_piece, self._piece_end = self.cursor.piece, self.cursor.mark_row
        if not reading.stream.pure:
            seed_generators(key(reading.seed, reading.name, "piece", self.pass_index, unit, self._next_piece))
        if self._pieces is None:
            size = 1 if self._row_by_row else min(reading.round_rows // reading.lanes, _MAX_PIECE_ROWS)
            self._pieces = iter(reading.stream.read(unit, self.cursor.mark, size=size, pass_index=self.pass_index))
        piece = next(self._pieces, None)
        if piece is None:
            return False
        self._piece = piece
        self._next_piece += 1
        self._piece_end += len(piece.rows)
        self._keep_mark()
        return True

    def _keep_mark(self) -> None:
        # A resume reads whole pieces again, so it needs a mark between two of those.
        if self._piece.mark is not None and self._piece_end <= self.cursor.row and not self._row_by_row:
            self.cursor = Cursor(
                self.cursor.units_done, self.cursor.row, self._next_piece, self._piece_end, self._piece.mark
            )

    def _explain(self, unit: int, error: Exception) -> DataError:
        name, row = self._reading.stream.locate(unit, self.cursor.row, self.pass_index)
        place = f"{name or 'the data set'} at or after row {row}"
        remedy = "Remove the cause, and resume from the last checkpoint."
        if is_damage(error):
            remedy = (
                "The data is damaged. Set skip_bad_units to resume without the rest of this unit, or repair it. If the "
                "repair changes a file's size, the data has to start afresh."
            )
        return read_error(place, error, remedy)


def changed_error(reading: Reading, units: list[int], saved: object, found: object) -> StateError:
    names = ", ".join(reading.stream.unit_name(unit) for unit in list(dict.fromkeys(units))[:10])
    return StateError(
        f"The rows of {names} are not those that the state was saved with: expected {saved}, found {found}. The data "
        "or a transform has changed, or a transform draws from a generator of its own. Put things back as they were, "
        "or start the data afresh."
    )
