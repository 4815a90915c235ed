"""Reads blocks of rows from a lane. Lane l of n goes through the units l, l + n, ... of the pass's shuffled queue."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from samestep.batching.digest import digest
from samestep.batching.rows import concat
from samestep.errors import DataError, SamestepError, StateError
from samestep.faults import back_off, is_passing, read_error
from samestep.order.keys import key, permute
from samestep.saved import BadUnit, Cursor, RowSet
from samestep.seeding import borrowed_generators, seed_generators
from samestep.sources import Ints, Piece, Rows, Stream
from samestep.stream.columns import Kinds, agreed, kinds_of
from samestep.stream.documents import documents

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
    token_column: str | None = None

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


class Block(NamedTuple):
    rows: Rows
    report: Report


class Lanes:
    """The lanes that one thread reads. A lane stays open between requests that follow each other."""

    def __init__(self, readings: list[Reading], tick: Callable[[], None]) -> None:
        self._readings, self._tick = readings, tick
        self._open: dict[tuple[int, int], _Lane] = {}

    def read(self, request: Request) -> Block | SamestepError:
        """The block. A read error is returned, for the caller to share with all ranks; what `tick` raises is not."""
        reading, name = self._readings[request.source], (request.source, request.lane)
        lane = self._open.get(name)
        if lane is None or (lane.pass_index, lane.cursor) != (request.pass_index, request.cursor):
            lane = self._open[name] = _Lane(reading.of(request.row_set), request, self._tick)
        try:
            with nullcontext() if reading.stream.pure else borrowed_generators():
                return lane.read(request.rows, request.bad_units)
        except _Failure as failure:
            return failure.error

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def first_rows_digest(stream: Stream) -> str:
    """A digest of a stream's first four rows."""
    reading = Reading(stream, "", seed=0, shuffle=False, lanes=1, round_rows=4, read_retries=5)
    lanes = Lanes([reading], lambda: None)
    block = lanes.read(Request(0, 0, 0, Cursor(), reading.round_rows, ()))
    lanes.close()
    if isinstance(block, SamestepError):
        raise block
    return block.report.digest


class _Failure(Exception):
    def __init__(self, error: SamestepError) -> None:
        self.error = error


class _Lane:
    def __init__(self, reading: Reading, request: Request, tick: Callable[[], None]) -> None:
        self._reading, self._tick = reading, tick
        self.pass_index, self.cursor = request.pass_index, request.cursor
        self._units = reading.units_of(request.lane, request.pass_index)
        self._pieces: Iterator[Piece] | None = None
        self._piece = Piece([])
        self._next_piece = self._piece_end = 0  # The number of the next piece, and the row at which it begins.

    def read(self, count: int, known_bad: tuple[BadUnit, ...]) -> Block:
        parts, runs, bad_units = [], [], []
        while count and self.cursor.slot < len(self._units):
            unit, row = self._units[self.cursor.slot], self.cursor.row
            cuts = [bad.row - row for bad in known_bad if bad.unit == unit and bad.pass_index <= self.pass_index]
            wanted = min([count, *cuts])
            try:
                rows = self._next_rows(unit, wanted) if wanted > 0 else None
            except _Failure as failure:
                if not self._reading.skip_bad_units or isinstance(failure.error, StateError):
                    raise
                bad_units.append(BadUnit(self.pass_index, unit, row))
                rows = None
            if rows is None:
                self.close()
                self.cursor = Cursor(self.cursor.slot + 1)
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
        lengths = None
        try:
            tables = [kinds_of(part) or {} for part in parts if len(parts) > 1 and not isinstance(part, list)]
            for found in tables[1:]:
                tables[0] = agreed(tables[0], "its start", found, "a later part")
            rows = concat(parts)
            if self._reading.token_column and runs:
                rows, lengths = documents(rows, self._reading.token_column)
            columns = kinds_of(rows) if lengths is None or lengths.any() else None
            is_table = not isinstance(rows, list)
            return Block(rows, Report(runs, lengths, columns, is_table, digest(rows), cursor, bad_units))
        except Exception as error:
            place = f"{self._reading.stream.unit_name(runs[0][0])}, from row {runs[0][1]} on"
            if isinstance(error, DataError):
                raise _Failure(DataError(f"In {place}: {error}")) from None
            raise _Failure(read_error(place, error, "Rows must be plain values, arrays or tensors.")) from None

    def _next_rows(self, unit: int, count: int) -> Rows | None:
        """Up to `count` rows from the cursor on, or None at the end of the unit."""
        attempt = 0
        while self._pieces is None or self._piece_end <= self.cursor.row:
            self._tick()
            try:
                more = self._advance(unit)
            except Exception as error:
                self.close()
                if attempt >= self._reading.read_retries or not is_passing(error):
                    raise _Failure(self._explain(unit, error)) from None
            else:
                if more:
                    continue
                if self._piece_end < self.cursor.row:
                    raise _Failure(changed_error(self._reading, [unit], f"{self.cursor.row} rows", self._piece_end))
                return None
            back_off(attempt, self._tick)
            attempt += 1
        start = len(self._piece.rows) - (self._piece_end - self.cursor.row)
        rows = self._piece.rows[start : start + count]
        self.cursor = self.cursor._replace(row=self.cursor.row + len(rows))
        self._keep_mark()
        return rows

    def _advance(self, unit: int) -> bool:
        reading = self._reading
        if self._pieces is None:
            self._next_piece, self._piece_end = self.cursor.piece, self.cursor.mark_row
        if not reading.stream.pure:
            seed_generators(key(reading.seed, reading.name, "piece", self.pass_index, unit, self._next_piece))
        if self._pieces is None:
            size = min(reading.round_rows // reading.lanes, _MAX_PIECE_ROWS)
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
        if self._piece.mark is not None and self._piece_end <= self.cursor.row:
            self.cursor = Cursor(self.cursor.slot, self.cursor.row, self._next_piece, self._piece_end, self._piece.mark)

    def _explain(self, unit: int, error: Exception) -> DataError:
        name, row = self._reading.stream.locate(unit, self.cursor.row, self.pass_index)
        place = f"{name or 'the data set'} at or after row {row}"
        remedy = (
            "Repair the data and resume from the last checkpoint, or set skip_bad_units to leave out the rest of it."
        )
        return read_error(place, error, remedy)


def changed_error(reading: Reading, units: list[int], saved: object, found: object) -> StateError:
    names = ", ".join(reading.stream.unit_name(unit) for unit in list(dict.fromkeys(units))[:10])
    return StateError(
        f"The rows of {names} are not those that the state was saved with: expected {saved}, found {found}. The data "
        "or a transform has changed, or a transform draws from a generator of its own. Put things back as they were, "
        "or start the data afresh."
    )
