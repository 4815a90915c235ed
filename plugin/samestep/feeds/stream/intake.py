"""Which rows a round has read from all its lanes, and their places in the order. It needs no file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from samestep.errors import StateError
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.requests import Report, Run
from samestep.feeds.stream.trained import Rest, later_rows
from samestep.order.arrays import Ints, offsets_of
from samestep.order.keys import key
from samestep.order.packing import Pack, Segments
from samestep.order.shuffling import Documents, plan_round
from samestep.runtime.settings import Settings
from samestep.state.packed import packed_ints, unpacked_ints
from samestep.state.rounds import Method, RoundContent, RoundStart


@dataclass(frozen=True)
class Intake:
    """The rows are counted through the runs, and the runs through the lanes."""

    runs: list[Run]
    numbers: Ints
    lengths: Ints | None
    checks: list[tuple[int, int, int, str]]
    method: Method | None

    @classmethod
    def of_reports(cls, reports: list[Report], pack: Pack | None) -> "Intake":
        lengths = [report.lengths for report in reports if report.lengths is not None]
        return cls(
            [run for report in reports for run in report.runs],
            np.concatenate([report.numbers for report in reports]),
            np.concatenate(lengths) if lengths else None,
            [check for report in reports for check in report.checks],
            pack.method if pack else None,
        )

    @classmethod
    def of_saved(cls, saved: RoundContent, courses: Courses) -> "Intake":
        values, numbers = unpacked_ints(saved.runs), unpacked_ints(saved.numbers)
        lengths, width = None if saved.lengths is None else unpacked_ints(saved.lengths), len(Run._fields)
        runs = [] if len(values) % width else [Run(*each) for each in values.reshape(width, -1).T.tolist()]
        if not (
            all(0 <= run.lane < courses.plan.lanes and 0 <= run.place < courses.length(run.lane) for run in runs)
            and all(run.count >= 0 for run in runs)
            and sum(run.count for run in runs) == len(numbers) == len(numbers if lengths is None else lengths)
        ):
            raise StateError("The state is damaged: its open round does not fit its plan. Use another checkpoint.")
        return cls(runs, numbers, lengths, saved.checks, saved.method)

    @cached_property
    def saved(self) -> RoundContent:
        return RoundContent(
            runs=packed_ints(np.array(self.runs, np.int64).T.ravel()),
            numbers=packed_ints(self.numbers, ascending=True),
            lengths=None if self.lengths is None else packed_ints(self.lengths),
            checks=self.checks,
            method=self.method,
        )

    @cached_property
    def offsets(self) -> Ints:
        """Each run's first row, and the number of all rows."""
        return offsets_of([run.count for run in self.runs])

    @cached_property
    def tokens(self) -> Ints:
        """Without packing a row counts as one token."""
        return np.ones(len(self.numbers), np.int64) if self.lengths is None else self.lengths

    def segments(self, start: RoundStart, courses: Courses, name: str, settings: Settings) -> tuple[Segments, int]:
        """The round's segments, and the cell after them."""
        seed = key(settings.seed, name, "round", start.pass_index, start.number) if settings.shuffle else None
        pack = settings.pack and replace(settings.pack, method=self.method)
        return plan_round(self._documents(courses), pack, start.cells, seed, shuffle_samples=start.order > 1)

    def _documents(self, courses: Courses) -> Documents:
        """The rows without what was trained on before a revision."""
        whole, rests = Documents.whole(self.tokens), dict(self._rests(courses))
        if not rests:
            return whole
        parts = [(row, start, stop - start) for row, rest in rests.items() for start, stop in rest.ranges]
        kept = np.delete(np.array(whole), list(rests), axis=1)
        columns = np.concatenate([kept, np.array(parts, np.int64).reshape(-1, 3).T], axis=1)
        return Documents(*columns[:, np.argsort(columns[0], kind="stable")])

    def _rests(self, courses: Courses) -> Iterator[tuple[int, Rest]]:
        for run, offset in zip(self.runs, self.offsets.tolist(), strict=False) if courses.remnants else ():
            if remnant := courses[run.lane][run.place].remnant:
                numbers = self.numbers[offset : offset + run.count].tolist()
                for trained, keys in (
                    (remnant.stored, numbers),
                    (remnant.given, range(run.first, run.first + run.count)),
                ):
                    for row, number in enumerate(keys if trained else (), offset):
                        assert trained is not None
                        rest = Rest(0, []) if 0 <= number < trained.before else later_rows(trained).get(number)
                        length = int(self.tokens[row])
                        if rest and (not rest.ranges or rest.length == length or remnant.is_truncated_anew):
                            yield row, Rest(length, [(a, min(b, length)) for a, b in rest.ranges if a < length])
