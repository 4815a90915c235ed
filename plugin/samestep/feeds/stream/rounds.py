"""One source's rounds. From the same reports every rank derives the same plan; there is no I/O here."""

from collections import Counter, deque
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import numpy as np

from samestep.errors import DataError
from samestep.feeds.feed import Origin
from samestep.feeds.stream.bad_units import refuse_many_bad_units, saved_bad_units
from samestep.feeds.stream.lanes import Reading, Report, Request, changed_error
from samestep.order.arrays import Ints, offsets_of, ranges
from samestep.order.keys import key, permutation
from samestep.order.packing import Segments, plan
from samestep.rows import Rows
from samestep.rows.columns import Kinds, agreed
from samestep.rows.spans import Spans, spans_of
from samestep.rows.tables import take
from samestep.runtime.settings import Settings
from samestep.state.loader import Cursor, RoundStart, SourceState

_REMEMBERED_PASSES = 8


@dataclass
class Content:
    """A round's plan, and the rows of it that this rank holds."""

    segments: Segments
    """Their `rows` count through the blocks of all lanes."""
    runs: list[tuple[int, int, int]]
    held: Ints
    """For each segment, its row in `rows`, or -1 if another rank has it."""
    rows: Rows

    def from_cell(self, cell: int) -> "Content":
        """What is left from a cell on. Where that is little, it is copied, so that the rest can be freed."""
        first = self.segments.cells.searchsorted(cell)
        held = self.held[first:].copy()
        kept = np.unique(held[held >= 0])
        if 4 * len(kept) >= len(self.rows):
            return self
        held[held >= 0] = kept.searchsorted(held[held >= 0])
        segments = Segments(*(values[first:] for values in self.segments))
        return Content(segments, self.runs, held, take(self.rows, kept) if len(kept) else [])

    @cached_property
    def documents(self) -> dict[str, Spans]:
        """When packing, the columns of `rows`."""
        table: Any = self.rows
        # A block of empty documents lacks the other columns, and has nulls there.
        filled = {
            name: table[name].fill_null([]) if table[name].null_count else table[name] for name in table.column_names
        }
        return {name: spans for name, column in filled.items() if (spans := spans_of(column))}


@dataclass
class Round:
    start: RoundStart
    digests: list[str]
    end_cells: int
    content: Content | None
    """None if all of the round's samples are skipped."""


class Rounds:
    """The rounds that are planned and not used up, and the start of the next one."""

    def __init__(self, reading: Reading, settings: Settings, saved: SourceState | None) -> None:
        self.reading, self._settings, self._saved = reading, settings, saved
        self.sample_cells = settings.pack.seq_length if settings.pack else 1
        self.planned: deque[Round] = deque()
        self.next = saved.round if saved and saved.round else RoundStart(cursors=[Cursor()] * reading.lanes)
        self.expected_digests = saved.digests if saved else []
        if saved and saved.is_format_1:
            if reading.stream.values_changed_since_format_1:
                self.expected_digests = []
            if reading.stream.format_1_rows(dropped=False) is not None:
                self.next = self.next.model_copy(update={"row_set": "format 1"})
        self.bad_units = saved_bad_units(saved) if saved else []
        self.columns: Kinds | None = None
        self.finished_passes: dict[int, tuple[int, int]] = {}
        """For recent passes, how many samples each has and how many there are up to its end."""
        self._tokens = self._cells = 0
        self._tally = Counter[str]()

    @property
    def complete(self) -> int:
        """How many samples are planned in whole."""
        return self.next.cells // self.sample_cells

    def requests(self, source: int) -> list[Request]:
        """The blocks of the next round. Where few lanes are left, each gives more rows."""
        start = self.next
        lanes = [(lane, cursor) for lane, cursor in enumerate(start.cursors) if cursor is not None]
        rows, bad_units = self.reading.round_rows // len(lanes), tuple(self.bad_units)
        return [
            Request(source, lane, start.pass_index, cursor, rows, bad_units, start.row_set) for lane, cursor in lanes
        ]

    def add(self, reports: dict[int, Report], held_lanes: list[int], rows: Rows, wanted: list[tuple[int, int]]) -> None:
        """Plan the next round from each open lane's report. Its rows are kept if it has `wanted` samples."""
        start, lanes = self.next, sorted(reports)
        self._check_digests(reports)
        refuse_many_bad_units(self.reading.stream, chain(self.bad_units, *(reports[n].bad_units for n in lanes)))
        self._check_columns([reports[lane] for lane in lanes])
        counts = np.array([sum(run[2] for run in reports[lane].runs) for lane in lanes])
        segments, end_cells = self._plan([reports[lane] for lane in lanes], int(counts.sum()))
        cursors = [reports[lane].cursor if lane in reports else None for lane in range(self.reading.lanes)]
        following = {"number": start.number + 1, "cells": end_cells, "cursors": cursors}
        if any(cursor is not None for cursor in cursors):
            self.next = start.model_copy(update=following)
        elif start.row_set == "format 1":
            self.next = start.model_copy(
                update=following | {"cursors": [Cursor()] * len(cursors), "row_set": "dropped"}
            )
        else:
            self.next = self._next_pass(end_cells)
        content = None
        if any(
            start.cells < stop * self.sample_cells and end_cells > first * self.sample_cells for first, stop in wanted
        ):
            mine = np.isin(lanes, held_lanes)
            held = np.full(counts.sum(), -1)
            held[ranges(offsets_of(counts)[:-1][mine], counts[mine])] = np.arange(len(rows))
            content = Content(
                segments, [run for lane in lanes for run in reports[lane].runs], held[segments.rows], rows
            )
        self.planned.append(Round(start, [reports[lane].digest for lane in lanes], self.next.cells, content))
        self.expected_digests = []
        if start.row_set != "dropped":  # The dropped rows meet the same damage again.
            self.bad_units += [bad for lane in lanes for bad in reports[lane].bad_units]
        self._tokens += int(segments.lengths.sum())
        self._cells += self.next.cells - start.cells
        for report in reports.values():
            self._tally.update(report.tally)

    def release(self, samples: int) -> None:
        """Drop the rounds that hold nothing from this sample on."""
        while self.planned and self.planned[0].end_cells <= samples * self.sample_cells:
            self.planned.popleft()

    def shrink(self, samples: int) -> None:
        """Make room for the next round: keep only the rows from this sample on."""
        cell = samples * self.sample_cells
        for each in takewhile(lambda each: each.start.cells < cell, self.planned):
            each.content = each.content and each.content.from_cell(cell)

    def resume_point(self, samples: int) -> tuple[RoundStart, list[str]]:
        """The round from which this sample is reached again, and its digests if they are known."""
        for each in self.planned:
            if each.end_cells > samples * self.sample_cells:
                return each.start, each.digests
        return self.next, self.expected_digests

    def passes(self, samples: int) -> float:
        """Until a pass's end has been seen, its fraction is measured against the pass before; in the first it is 0."""
        if self._saved and self._saved.samples == samples and not self.planned:
            return self._saved.passes
        start, _ = self.resume_point(samples)
        done = samples - start.pass_start_cells // self.sample_cells
        if length := self.finished_passes.get(start.pass_index, (0, 0))[0]:
            return start.pass_index + done / length
        length = start.previous_pass_samples
        return start.pass_index + (min(done, length - 1) / length if length else 0.0)

    def progress(self, samples: int) -> dict[str, float]:
        figures = {"samples": samples, "passes": self.passes(samples), **self._tally}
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
            segments, runs = each.content.segments, each.content.runs
            samples = segments.cells // self.sample_cells
            wanted = slice(*samples.searchsorted((start, stop)))
            offsets = offsets_of([count for _, _, count in runs])
            numbers = offsets.searchsorted(segments.rows[wanted], side="right") - 1
            rows = segments.rows[wanted] - offsets[numbers]
            for sample, run, row in zip(samples[wanted].tolist(), numbers.tolist(), rows.tolist(), strict=True):
                unit, first, _ = runs[run]
                place = self.reading.stream.locate(unit, first + row, each.start.pass_index)
                found[sample].append(Origin(self.reading.name, *place))
        return found

    def _plan(self, reports: list[Report], count: int) -> tuple[Segments, int]:
        reading, start = self.reading, self.next
        seed = key(reading.seed, reading.name, "round", start.pass_index, start.number)
        order = permutation(count, seed) if reading.shuffle else np.arange(count)
        packed = [report.lengths for report in reports if report.lengths is not None]
        lengths = np.concatenate(packed)[order] if packed else np.ones(count, np.int64)
        segments, end_cells = plan(self.reading.pack, lengths, start.cells)
        return segments._replace(rows=order[segments.rows]), end_cells

    def _next_pass(self, end_cells: int) -> RoundStart:
        start = self.next
        if end_cells == start.pass_start_cells:
            raise DataError(
                f"Pass {start.pass_index} over {self.reading.name!r} is empty. Check its files and filters, and that "
                "iterating it starts from the beginning each time."
            )
        if self._settings.closes_passes:
            end_cells += -end_cells % self.sample_cells
        end = end_cells // self.sample_cells
        samples = end - start.pass_start_cells // self.sample_cells
        self.finished_passes[start.pass_index] = samples, end
        self.finished_passes.pop(start.pass_index - _REMEMBERED_PASSES, None)
        return RoundStart(
            pass_index=start.pass_index + 1,
            cells=end_cells,
            pass_start_cells=end_cells,
            previous_pass_samples=samples,
            cursors=[Cursor()] * self.reading.lanes,
        )

    def _check_columns(self, reports: list[Report]) -> None:
        """Python rows are left as they are, so they may differ. Tables are joined."""
        for report in reports:
            if self.columns is None:
                self.columns = report.columns
            elif report.columns and report.is_table and report.columns != self.columns:
                place = self.reading.stream.unit_name(report.runs[0][0])
                self.columns = agreed(self.columns, f"other data of {self.reading.name!r}", report.columns, place)

    def _check_digests(self, reports: dict[int, Report]) -> None:
        for request, saved in zip(self.requests(0), self.expected_digests, strict=False):
            report = reports[request.lane]
            if report.digest != saved:
                opened = self.reading.units_of(request.lane, request.pass_index)[request.cursor.units_done]
                units = [unit for unit, _, _ in report.runs] or [opened]
                raise changed_error(self.reading, units, f"the digest {saved}", report.digest)
