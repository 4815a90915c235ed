"""Reads blocks of rows from lanes. A lane goes through the extents of its course."""

import math
from collections import Counter
from functools import partial

import numpy as np

from samestep.errors import DataError, SamestepError, StateError
from samestep.feeds.stream.bad_units import recorded_end
from samestep.feeds.stream.documents import documents
from samestep.feeds.stream.extents import Failure, OpenExtent
from samestep.feeds.stream.pacing import Meter
from samestep.feeds.stream.pass_plans import Line, extent_sizes
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Block, Report, Request, Run
from samestep.feeds.stream.trained import untouched_from
from samestep.order.arrays import Ints
from samestep.order.strata import Amount
from samestep.rows import Rows
from samestep.rows.columns import agreed, kinds_of
from samestep.rows.digest import digest
from samestep.rows.sizes import value_bytes
from samestep.rows.tables import concat
from samestep.runtime.faults import is_damage, read_error
from samestep.runtime.seeding import borrowing_call
from samestep.sources import Piece
from samestep.state.rounds import BadUnit, Cursor, Pace, Remnant

_MOST_PREFETCHED, _PREFETCH_WITHIN_BYTES = 3, 512 << 10
"""A lane may go through several small extents in one round."""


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
        if lane is None or (lane.trip, lane.cursor) != (request.trip, request.cursor):
            for other in [n for n, each in self._open.items() if n[0] == request.source and each.trip != request.trip]:
                self._open.pop(other).close()
            if lane:
                lane.close()
            lane = _Lane(reading.viewed(request.trip.view), request)
        try:
            block = lane.read(request) if reading.stream.pure else borrowing_call(partial(lane.read, request))
        except BaseException as error:
            lane.close()
            if isinstance(error, Failure):
                return error.error
            raise
        self._open[name] = lane
        return block

    def prefetch(self, requests: list[Request]) -> None:
        """Let the storage begin on the extents that these requests will open. Pure streams have threads instead."""
        for request in requests:
            reading, (place, *_) = self._readings[request.source], request.cursor
            if reading.stream.pure or not reading.layout.is_remote:
                continue
            reading, course, stored = reading.viewed(request.trip.view), request.course, 0
            for each in range(place, min(place + _MOST_PREFETCHED, len(course))):
                extent = course[each]
                if stored < _PREFETCH_WITHIN_BYTES and (each > place or request.cursor == Cursor(place)):
                    places = range(each, min(each + 2, len(course)))
                    reading.layout.prefetch(*(request.trip.task(reading, course, at).visit for at in places))
                stored += (extent.stop or int(reading.sizes[extent.unit])) - extent.start

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class _Lane:
    def __init__(self, reading: Reading, request: Request) -> None:
        self._reading, self.trip, self._course = reading, request.trip, request.course
        self._number = request.lane
        self._sizes = extent_sizes(Line(self._course.units, self._course.parts), reading.sizes)
        self._total = int(self._sizes.sum())
        self._extent = self._open(request.cursor)
        self._sized: tuple[Piece | None, int] = None, 0

    @property
    def cursor(self) -> Cursor | None:
        return self._extent.cursor if self._extent else None

    def read(self, request: Request) -> Block:
        meter = Meter(request.most, request.pace or Pace(), self._total, request.share, request.expansion)
        draft, bad_units = _Draft(), []
        while (extent := self._extent) and not meter.is_full:
            visit, cursor = extent.task.visit, extent.cursor
            end = recorded_end(request.bad_units, visit, self.trip.pass_index)
            try:
                piece = (
                    None
                    if end and cursor.row >= end.row and cursor.pieces_done >= (end.pieces or 0)
                    else extent.piece()
                )
            except Failure:
                raise
            except Exception as error:
                if not (self._reading.settings.skip_bad_units and is_damage(error)):
                    raise Failure(self._explain(extent, error)) from None
                # Strata cut the files elsewhere in each pass.
                until = self.trip.pass_index + 1 if self.trip.has_strata else None
                end = BadUnit(self.trip.pass_index, visit.unit, cursor.row, until, visit.start, cursor.pieces_done)
                bad_units.append(end)
                piece = None
            if piece is None or (end and cursor.row >= end.row and extent.taken < len(piece.rows)):
                place = cursor.extents_done
                is_part = any(self._course[place][1:4])
                meter.end_extent(int(self._sizes[place]), is_whole=not (is_part or end))
                self.close()
                self._extent = self._open(Cursor(place + 1))
            elif not self._take(extent, piece, meter, draft, end.row - cursor.row if end else math.inf):
                break
        return self._block(draft, request.pace and meter.pace(), meter.finished, bad_units)

    def close(self) -> None:
        self._sized = None, 0
        if self._extent:
            self._extent.close()

    def _open(self, cursor: Cursor) -> OpenExtent | None:
        if (place := cursor.extents_done) == len(self._course):
            return None
        if (remnant := self._course[place].remnant) and cursor == Cursor(place):
            cursor = remnant.cursor._replace(extents_done=place)
        return OpenExtent(self._reading, self.trip.task(self._reading, self._course, place), cursor)

    def _take(self, extent: OpenExtent, piece: Piece, meter: Meter, draft: "_Draft", most: float) -> bool:
        """Take from a piece what the meter allows. Gives whether the block goes on."""
        (rows, _, trace), taken, (place, first, *_) = piece, extent.taken, extent.cursor
        if self._sized[0] is not piece:
            self._sized = piece, value_bytes(rows) if self.trip.order > 1 else 0
        size, is_stored = self._sized[1], trace is not None and trace.reach is not None
        # The piece of a batched filter stands for several.
        amount = Amount(len(rows), size, max(trace.stored_rows / self.trip.piece_rows, 1) if trace else 1)
        part = meter.admit(amount, taken, trace.length if trace else size + 1, is_stored=is_stored, most=most)
        if count := len(rows) - taken if part is None else part:
            numbers = None if trace is None or trace.numbers is None else trace.numbers[taken : taken + count]
            draft.add(extent.take(count), Run(self._number, place, first, count), numbers)
            if (remnant := self._course[place].remnant) and not _fits(remnant, piece, draft.parts[-1], first):
                raise Failure(
                    StateError(
                        f"{extent.task.stream.unit_name(extent.task.visit.unit)} gives other rows than before the "
                        "revision, and its maps do not tell which stored rows they come from. So rows would be "
                        "repeated or lost. Put its filters and maps back as they were, or give the source another name "
                        "to start it afresh."
                    )
                )
        if part is None:
            extent.finish_piece()
            self._sized = None, 0
        return part is None or part == most

    def _block(self, draft: "_Draft", pace: Pace | None, expansion: tuple[float, float], bad: list[BadUnit]) -> Block:
        lengths, tally, parts = None, Counter[str](), draft.parts
        try:
            tables = [kinds_of(part) or {} for part in parts if len(parts) > 1 and not isinstance(part, list)]
            for found in tables[1:]:
                tables[0] = agreed(tables[0], "its start", found, "a later part")
            rows, checks = concat(parts), draft.checks()
            if (pack := self._reading.pack) and parts:
                rows, lengths, tally = documents(rows, pack, as_format_1=self.trip.order == 1)
            columns = kinds_of(rows) if lengths is None or lengths.any() else None
            numbers = np.concatenate(draft.numbers)
            content = self._runs(draft), numbers, checks, lengths, columns, not isinstance(rows, list), digest(rows)
            return Block(rows, Report(*content, self.cursor, pace, expansion, bad, tally))
        except Exception as error:
            run = draft.runs[0]
            task = self.trip.task(self._reading, self._course, run.place)
            name, row = self._reading.locate(*task[:3], run.first, int(draft.numbers[1][0]))
            place = f"{name or 'the data set'}, from row {row} on"
            if isinstance(error, DataError):
                raise Failure(DataError(f"In {place}: {error}")) from None
            raise Failure(read_error(place, error, "Rows must be plain values, arrays or tensors.")) from None

    def _runs(self, draft: "_Draft") -> list[Run]:
        runs = [*draft.runs]
        if cursor := self.cursor:
            empty = Run(self._number, cursor.extents_done, cursor.row, 0)
            last = runs.pop() if runs and runs[-1].place == empty.place else empty
            runs.append(last._replace(is_open=1, reach=cursor.reach or 0))
        return [run._replace(probe=self._reading.layout.probe(int(self._course.units[run.place]))) for run in runs]

    def _explain(self, extent: OpenExtent, error: Exception) -> DataError:
        cursor = extent.cursor
        number = cursor.number if cursor.number is not None else -1 if cursor.row else 0
        name, row = self._reading.locate(*extent.task[:3], cursor.row, number)
        remedy = "Remove the cause, and resume from the last checkpoint."
        if is_damage(error):
            remedy = (
                "The data is damaged. Set skip_bad_units to resume without the rest of this unit, or remove the file, "
                "or repair it, after which it is read from its start again. The resume then prints the `revise_at` "
                "line that accepts the change."
            )
        return read_error(f"{name or 'the data set'} at or after row {row}", error, remedy)


class _Draft:
    """The rows of a block so far."""

    def __init__(self) -> None:
        self.parts: list[Rows] = []
        self.runs: list[Run] = []
        self.numbers: list[Ints] = [np.empty(0, np.int64)]
        self._last_unnumbered: dict[tuple[int, int], tuple[int, Rows]] = {}

    def add(self, rows: Rows, run: Run, numbers: Ints | None) -> None:
        self.parts.append(rows)
        self.numbers.append(np.full(run.count, -1) if numbers is None else numbers)
        if numbers is None:
            self._last_unnumbered[run.lane, run.place] = run.first + run.count - 1, rows
        if self.runs and self.runs[-1].place == run.place:
            run = run._replace(first=self.runs[-1].first, count=self.runs.pop().count + run.count)
        self.runs.append(run)

    def checks(self) -> list[tuple[int, int, int, str]]:
        return [(*where, row, digest(rows[len(rows) - 1 :])) for where, (row, rows) in self._last_unnumbered.items()]


def _fits(remnant: Remnant, piece: Piece, rows: Rows, first: int) -> bool:
    """Whether the record of trained rows can be applied to these rows of a piece."""
    trace = piece.trace
    is_numbered, earliest = (trace.numbers is not None, trace.first_number or 0) if trace else (False, 0)
    if remnant.stored and not is_numbered and earliest < untouched_from(remnant.stored):
        return False
    if remnant.check and 0 <= (at := remnant.check[0] - first) < len(rows):
        return digest(rows[at : at + 1]) == remnant.check[1]
    return True
