"""One source's rounds. From the same reports every rank derives the same plan; there is no I/O here."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np

from samestep.errors import DataError
from samestep.feeds.feed import BY_BYTES, Origin
from samestep.feeds.stream import starts
from samestep.feeds.stream.bad_units import refuse_many_bad_units, with_new
from samestep.feeds.stream.bytes_read import share_read
from samestep.feeds.stream.contents import Content
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.extents import changed_error
from samestep.feeds.stream.intake import Intake
from samestep.feeds.stream.pacing import quotas
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Report, Request, Run, Trip
from samestep.order.arrays import offsets_of, ranges
from samestep.rows import Rows
from samestep.rows.columns import Kinds, agreed
from samestep.state.loader import PassCount, SourceState
from samestep.state.rounds import Pace, RoundStart

_REMEMBERED_PASSES, _MOST_BY_BYTES = 8, 0.999


class Prepared(NamedTuple):
    """A round that can be read."""

    start: RoundStart
    courses: Courses
    trip: Trip


@dataclass
class Round:
    prepared: Prepared
    intake: Intake
    digests: list[str]
    end_cells: int
    content: Content | None
    """None if all of the round's samples are skipped."""
    following: RoundStart
    reading: Reading

    @cached_property
    def shares_read(self) -> tuple[float, float]:
        """The share of the pass's bytes that lies before the round, and that up to its end."""
        start, courses, _ = self.prepared
        return share_read(start, courses, self.reading), share_read(self.following, courses, self.reading)


class Rounds:
    """The rounds that are planned and not used up, and the start of the next one."""

    def __init__(self, reading: Reading, saved: SourceState) -> None:
        self.reading, self.saved, self._settings = reading, saved, reading.settings
        self.sample_cells = self._settings.sample_cells
        self.planned: deque[Round] = deque()
        self.next = saved.round or RoundStart()
        self.bad_units = saved.bad_units
        self.columns: Kinds | None = None
        self.finished_passes: dict[int, tuple[int, int]] = {}
        """For recent passes, how many samples each has and how many there are up to its end."""
        self._prepared: Prepared | None = None
        self.is_prepared = self._has_read = False
        self._tokens = self._cells = 0
        self._tally = Counter[str]()

    @property
    def complete(self) -> int:
        """How many samples are planned in whole."""
        return self.saved.samples if self.saved.before else self.next.cells // self.sample_cells

    def prepare(self, share: float) -> Prepared:
        """The next round, for a source with this share of the mix. At the start of a pass this may open files."""
        if self._prepared is None or not self.is_prepared:
            start, last = starts.prepared(self.next, self.reading, share, self.saved.holdout), self._prepared
            assert start.plan is not None
            if last and last.start.plan is start.plan:
                self._prepared = last._replace(start=start)
            else:
                self._prepared = Prepared(
                    start, Courses(start.plan), Trip.of(start, self.reading.name, self._settings.seed)
                )
            self.is_prepared = True
        return self._prepared

    def requests(self, source: int, share: float, is_mine: Callable[[int], bool]) -> list[Request]:
        """Some lanes' blocks of the next round."""
        start, courses, trip = self.prepare(share)
        limits, *pacing = quotas(start, self._settings.shuffle_buffer)
        paces = start.paces or repeat(Pace() if start.order > 1 and self.reading.layout.files else None)
        bad_units = tuple(self.bad_units)
        return [
            Request(source, lane, trip, courses[lane], cursor, limit, bad_units, pace, *pacing)
            for lane, (cursor, limit, pace) in enumerate(zip(start.cursors, limits, paces, strict=False))
            if cursor and is_mine(lane)
        ]

    def add(self, reports: dict[int, Report], held_lanes: list[int], rows: Rows, wanted: list[tuple[int, int]]) -> None:
        """Plan the next round from each open lane's report. Its rows are kept if it has `wanted` samples."""
        prepared, lanes = self._prepared, sorted(reports)
        assert prepared is not None and self.is_prepared
        (start, courses, _), in_order = prepared, [reports[lane] for lane in lanes]
        self._check_digests(reports, prepared)
        if bad_units := [bad for report in in_order for bad in report.bad_units]:
            all_units = max(self.reading.stream.units, len(courses.line))
            refuse_many_bad_units(self.reading.stream, chain(self.bad_units, bad_units), all_units)
        self._check_columns(in_order, courses)
        intake = Intake.of_reports(in_order, self.reading.pack)
        segments, end_cells = intake.segments(start, courses, self.reading.name, self._settings)
        self.next = starts.following(start, reports, end_cells) or self._next_pass(start, end_cells)
        self.is_prepared, self._has_read, content, size = False, True, None, self.sample_cells
        if any(start.cells < stop * size and end_cells > first * size for first, stop in wanted):
            counts, mine = np.array([len(report.numbers) for report in in_order]), np.isin(lanes, held_lanes)
            held = np.full(counts.sum(), -1)
            held[ranges(offsets_of(counts)[:-1][mine], counts[mine])] = np.arange(len(rows))
            content = Content(segments, held[segments.rows], rows)
        digests = [report.digest for report in in_order]
        self.planned.append(Round(prepared, intake, digests, self.next.cells, content, self.next, self.reading))
        if bad_units and start.row_set != "dropped":  # The dropped rows meet the same damage again.
            self.bad_units = with_new(self.bad_units, bad_units, self.planned[0].prepared.start.pass_index)
        self._tokens += int(segments.lengths.sum())
        self._cells += self.next.cells - start.cells
        for report in in_order:
            self._tally.update(report.tally)

    def release(self, samples: int) -> None:
        """Drop the rounds that hold nothing from this sample on."""
        while self.planned and self.planned[0].end_cells <= samples * self.sample_cells:
            self.planned.popleft()

    def shrink(self, samples: int) -> None:
        """Make room for the next round: keep only the rows from this sample on."""
        cell = samples * self.sample_cells
        for each in takewhile(lambda each: each.prepared.start.cells < cell, self.planned):
            each.content = each.content and each.content.from_cell(cell)

    def drop_rows(self, start: int, stop: int) -> None:
        """These samples are skipped, so the rounds that hold no others need no rows."""
        for each in self.planned:
            if start * self.sample_cells <= each.prepared.start.cells and each.end_cells <= stop * self.sample_cells:
                each.content = None

    def snapshot(self, samples: int) -> Callable[[], SourceState]:
        """Gives the state from which this sample is reached again. Making that costs more than taking the snapshot."""
        if not self._has_read:
            return partial(_state, self.saved, {"samples": samples, "passes": self.passes(samples)}, None)
        found = self._round_at(samples)
        start, digests = (found.prepared.start, found.digests) if found else (self.next, [])
        place = {"samples": samples, "passes": self.passes(samples), "round": start, "digests": digests}
        place |= {"content": None, "bad_units": self.bad_units, "count": self.count_at(samples)}
        return partial(_state, self.saved, place, found.intake if found else None)

    def start_at(self, samples: int) -> RoundStart:
        """The start of the round that holds a sample."""
        return found.prepared.start if (found := self._round_at(samples)) else self.next

    def count_at(self, samples: int) -> PassCount | None:
        """The count, if there is one, with the size of this sample's pass once its end has been seen."""
        if count := self.saved.count:
            start = self.start_at(samples)
            for later in (*(each.prepared.start for each in self.planned), self.next):
                if later.pass_index > start.pass_index:
                    cells = later.pass_start_cells - start.pass_start_cells
                    return PassCount(cells=count.cells, known_pass=start.pass_index, known_cells=cells)
        return count

    def passes(self, samples: int) -> float:
        """Until a pass's end has been seen, its fraction is measured against the count, or else the pass before."""
        count, start = self.saved.count, self.start_at(samples)
        if not (self._has_read or count):
            return self.saved.passes
        done = samples - start.pass_start_cells // self.sample_cells
        if length := self.finished_passes.get(start.pass_index, (0, 0))[0]:
            return start.pass_index + done / length
        length = start.previous_pass_samples
        if count:
            first, cells = start.pass_start_cells, count.cells_of(start.pass_index)
            length = (first + cells) // self.sample_cells - first // self.sample_cells
            if length and count.known_pass == start.pass_index:
                return start.pass_index + min(done / length, 1)
        return start.pass_index + (min(done, length - 1) / length if length else 0.0)

    def progress(self, samples: int) -> dict[str, float]:
        figures = {"samples": samples, "passes": self.passes(samples), **self._tally}
        if not figures["passes"] and samples and (each := self._round_at(samples - 1) or self._round_at(samples)):
            (before, after), first = each.shares_read, each.prepared.start.cells
            into = max(samples * self.sample_cells - first, 0) / max(each.end_cells - first, 1)
            figures[BY_BYTES] = min(before + (after - before) * into, _MOST_BY_BYTES)
        if self._settings.pack and self._cells:
            figures["fill"] = self._tokens / self._cells
        if self.bad_units:
            figures["bad_units"] = len({bad.unit for bad in self.bad_units})
        return figures

    def origins(self, start: int, stop: int) -> dict[int, list[Origin]]:
        """Where the rows of each of these planned samples come from."""
        found: dict[int, list[Origin]] = {sample: [] for sample in range(start, stop)}
        for each in self.planned:
            if not each.content:
                continue
            (_, courses, trip), intake, segments = each.prepared, each.intake, each.content.segments
            reading, samples = self.reading.viewed(trip.view), segments.cells // self.sample_cells
            wanted = slice(*samples.searchsorted((start, stop)))
            for sample, row in zip(samples[wanted].tolist(), segments.rows[wanted].tolist(), strict=True):
                run = intake.runs[number := intake.offsets.searchsorted(row, side="right") - 1]
                task = trip.task(reading, courses[run.lane], run.place)
                place = reading.locate(
                    *task[:3], run.first + row - int(intake.offsets[number]), int(intake.numbers[row])
                )
                found[sample].append(Origin(reading.name, *place))
        return found

    def _round_at(self, samples: int) -> Round | None:
        return next((each for each in self.planned if each.end_cells > samples * self.sample_cells), None)

    def _next_pass(self, start: RoundStart, end_cells: int) -> RoundStart:
        if end_cells == start.pass_start_cells:
            if (held := self.reading.holdout) and not start.pass_index:
                raise DataError(
                    f"{self.reading.name!r} has nothing to train on beside its holdout of {held:,} rows. Lower that."
                )
            raise DataError(
                f"Pass {start.pass_index} over {self.reading.name!r} is empty. Check its files and filters, and that "
                "iterating it starts from the beginning each time. Packing also leaves out each example that has no "
                "answer, or whose first answer starts after the pack's seq_length."
            )
        if self._settings.closes_passes:
            end_cells += -end_cells % self.sample_cells
        following = starts.next_pass(start, end_cells, self.sample_cells)
        self.finished_passes[start.pass_index] = following.previous_pass_samples, end_cells // self.sample_cells
        self.finished_passes.pop(start.pass_index - _REMEMBERED_PASSES, None)
        return following

    def _check_columns(self, reports: list[Report], courses: Courses) -> None:
        """Python rows are left as they are, so they may differ. Tables are joined."""
        for report in reports:
            if self.columns is None:
                self.columns = report.columns
            elif report.columns and report.is_table and report.columns != self.columns:
                (place,) = self._names(report.runs[:1], courses)
                self.columns = agreed(self.columns, f"other data of {self.reading.name!r}", report.columns, place)

    def _check_digests(self, reports: dict[int, Report], prepared: Prepared) -> None:
        for (lane, report), saved in zip(
            sorted(reports.items()), [] if self._has_read else self.saved.digests, strict=False
        ):
            if report.digest != saved:
                cursor = prepared.start.cursors[lane]
                runs = [run for run in report.runs if run.count] or [
                    Run(lane, cursor.extents_done if cursor else 0, 0, 0)
                ]
                raise changed_error(self._names(runs, prepared.courses), f"the digest {saved}", report.digest)

    def _names(self, runs: Iterable[Run], courses: Courses) -> list[str]:
        return [self.reading.stream.unit_name(courses[run.lane][run.place].unit) for run in runs]


def _state(saved: SourceState, changes: dict[str, Any], intake: Intake | None) -> SourceState:
    return saved.model_copy(update=changes | ({"content": intake.saved} if intake else {}))
