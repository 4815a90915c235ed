"""One row of a file: whether a source gives it at all, and where rounds and saved states have it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from samestep.errors import ConfigError
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.intake import Intake
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.tallies import Tallier
from samestep.runtime.faults import retrying
from samestep.sources import PIECE_BYTES, Trace, Visit
from samestep.state.loader import SourceState

_PIECE_ROWS = 1024


class FileRow:
    def __init__(self, reading: Reading, unit: int, row: int) -> None:
        self.reading, self.unit, self.row = reading, unit, row
        self._before = {0: 0}
        """How many rows begin before some of the file's bytes."""

    def is_filtered(self) -> bool:
        """It reads the file up to the row, and does not tokenize. A row past the end is an error."""
        return retrying(self._is_filtered, self.reading.settings.read_retries)

    def is_held_out(self, state: SourceState) -> bool:
        runs = [run for run in state.holdout.runs if run.unit == self.unit] if state.holdout else []
        return any(0 <= self._number(run.start) < (run.held.stored or run.held.rows) for run in runs)

    def places(self, intake: Intake, courses: Courses) -> list[int]:
        """Where it stands among a round's rows."""
        found: list[int] = []
        for run, offset in zip(intake.runs, intake.offsets.tolist(), strict=False):
            extent = courses[run.lane][run.place]
            if extent.unit == self.unit:
                numbers = intake.numbers[offset : offset + run.count]
                found += (offset + (numbers == self._number(extent.start)).nonzero()[0]).tolist()
        return found

    def times_read(self, state: SourceState, *, at_most: bool) -> int:
        """In how many passes it was read: at least, before a state's open round, or at most, with that round."""
        if state.before:  # Its files are still numbered as before a revision.
            return 2**62 * at_most
        if (start := state.round) is None or start.plan is None:
            return (start.pass_index if start else 0) + bool(at_most and state.samples)
        courses = Courses(start.plan)
        if at_most and (state.content is None or self.places(Intake.of_saved(state.content, courses), courses)):
            return start.pass_index + 1
        for lane, cursor in enumerate(start.cursors):
            course = courses[lane]
            for place in (course.units == self.unit).nonzero()[0].tolist():
                extent = course[place]
                if self._number(extent.start) < 0 or (extent.stop and self._number(extent.stop) >= 0):
                    continue
                if extent.remnant or start.row_set != "all":
                    return start.pass_index + at_most
                if cursor and place == cursor.extents_done and cursor.row and cursor.number is None:
                    return start.pass_index + at_most
                is_read = not cursor or (cursor.extents_done, cursor.number or 0) > (place, self._number(extent.start))
                return start.pass_index + is_read
        return start.pass_index + 1  # A plan for the rest of a pass lacks what was read before it.

    def _is_filtered(self) -> bool:
        rows = 0
        for count, trace in self._traces(Visit(self.unit)):
            if count and trace.numbers is None:
                raise ConfigError(
                    f"The rows of {self.reading.name!r} cannot be traced back to their files, because a step changes "
                    "their number and does not tell how. `samestep show` gives the samples of a step."
                )
            if (rows := rows + trace.stored_rows) > self.row:
                return trace.numbers is None or self.row not in trace.numbers
        name = self.reading.stream.unit_name(self.unit)
        raise ConfigError(f"{name} has {rows:,} rows, counted from 0, so there is no row {self.row}.")

    def _number(self, start: int) -> int:
        """The row's number among those from a byte on. Negative if it lies before that."""
        if start not in self._before:
            known = max(byte for byte in self._before if byte < start)
            if self._before[known] > self.row:
                return -2  # Not -1, which stands for a row without a number.
            if found := self.reading.layout.locate(Visit(self.unit, start), 0):
                self._before[start] = found[1]
            else:
                count = partial(self._count, Visit(self.unit, known, start))
                self._before[start] = self._before[known] + retrying(count, self.reading.settings.read_retries)
        return self.row - before if (before := self._before[start]) <= self.row else -2

    def _count(self, visit: Visit) -> int:
        return sum(trace.stored_rows for _, trace in self._traces(visit))

    def _traces(self, visit: Visit) -> Iterator[tuple[int, Trace]]:
        stream = Tallier(self.reading).stream
        pieces = stream.visit(visit._replace(piece_bytes=PIECE_BYTES), None, size=_PIECE_ROWS, pass_index=0)
        try:
            yield from ((len(rows), trace or Trace(0)) for rows, _, trace in pieces)
        finally:
            with suppress(AttributeError):
                pieces.close()  # type: ignore[attr-defined]
