"""What a round asks of a lane, and what it gets back."""

import math
from collections import Counter
from typing import Any, NamedTuple

from samestep.feeds.stream.courses import Course
from samestep.feeds.stream.extents import Task
from samestep.feeds.stream.reading import Reading
from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.order.strata import Amount
from samestep.rows import Rows
from samestep.rows.columns import Kinds
from samestep.sources import PIECE_BYTES, Visit
from samestep.state.rounds import BadUnit, Cursor, Pace, RoundStart, RowSet


class Trip(NamedTuple):
    """What all lanes of a source have in common while one plan lasts."""

    pass_index: int
    order: int
    row_set: RowSet
    piece_rows: int
    view: dict[str, Any] | None
    plan_key: int
    seed_parts: list[int | str]
    has_strata: bool

    @classmethod
    def of(cls, start: RoundStart, name: str, seed: int) -> "Trip":
        plan = start.plan
        assert plan is not None
        shared = start.pass_index, start.order, start.row_set, plan.piece_rows, plan.view, key(plan.model_dump_json())
        return cls(*shared, [seed, name, "piece", start.pass_index], bool(plan.borders))

    def pieces_of(self, course: Course, place: int) -> tuple[int, int | None, list[int | str]]:
        """The rows and the bytes at which an extent's pieces end, and the key of their random draws."""
        unit, start, _, remnant, _ = course[place]
        if remnant:
            return remnant.piece_rows, remnant.piece_bytes, remnant.seed_parts
        if self.order == 1:
            return self.piece_rows, None, [*self.seed_parts, int(course.places[place])]
        return self.piece_rows, PIECE_BYTES, [*self.seed_parts, unit, *([start] if start else [])]

    def task(self, reading: Reading, course: Course, place: int) -> Task:
        (unit, start, stop, remnant, held), (rows, size, seed_parts) = course[place], self.pieces_of(course, place)
        visit = Visit(unit, start, stop, size, remnant and remnant.origin)
        return Task(reading.stream_of(self.row_set), visit, self.pass_index, rows, seed_parts, held)


class Request(NamedTuple):
    """A block to read. It says all that is needed, so any process can answer it at any time."""

    source: int
    lane: int
    trip: Trip
    course: Course
    cursor: Cursor
    most: Amount
    bad_units: tuple[BadUnit, ...]
    pace: Pace | None = None
    """Only lanes over files have one. Strata read a `share` of the stored bytes that they have left, within `most`."""
    share: float = math.inf
    expansion: float = 1.0


class Run(NamedTuple):
    """Consecutive rows of the extent at a place in a lane's course."""

    lane: int
    place: int
    first: int
    count: int  # type: ignore[assignment]
    is_open: int = 0
    """1 if the extent goes on after the block. Such an extent has a run even if it gave no rows."""
    reach: int = 0
    """The `Cursor.reach` of such an extent, or 0 if that is unknown."""
    probe: int = 0
    """Its file's `Layout.probe`."""


class Report(NamedTuple):
    """What all ranks learn about a block."""

    runs: list[Run]
    numbers: Ints
    """Each row's stored number, or -1."""
    checks: list[tuple[int, int, int, str]]
    """As in `RoundContent`."""
    lengths: Ints | None
    columns: Kinds | None
    is_table: bool
    digest: str
    cursor: Cursor | None
    pace: Pace | None
    expansion: tuple[float, float]
    bad_units: list[BadUnit]
    tally: Counter[str]
    """How many rows packing truncated or left out, under the names that `stats()` gives them."""


class Block(NamedTuple):
    rows: Rows
    report: Report
