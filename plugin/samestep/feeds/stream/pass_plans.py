"""Makes pass plans: strata for shuffled files of known sizes, and otherwise lanes that take the units in turn."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.reading import Reading
from samestep.order import strata
from samestep.order.arrays import Ints, offsets_of
from samestep.order.keys import key, permutation
from samestep.runtime.sharing import side_by_side
from samestep.sources import Layout
from samestep.state.packed import packed_ints
from samestep.state.rounds import Extent, HeldRun, PassPlan

MOST_PIECE_ROWS = 1024
_OPEN_BYTES_PER_LANE = 3584 << 10
"""Units that hold more than this while they are open get fewer lanes."""


class Line(NamedTuple):
    """Extents in a row: the unit of each, and by their places those that are no whole unit."""

    units: Ints
    parts: dict[int, Extent]

    @classmethod
    def of(cls, whole_units: Ints, parts: Iterable[Extent], ranks: Ints) -> "Line":
        """In the order of the units' `ranks`."""
        parts = sorted(parts, key=lambda part: part.start)
        units = np.concatenate([np.array([part.unit for part in parts], np.int64), whole_units])
        order = np.argsort(ranks[units], kind="stable")
        return cls(units[order], {place: parts[order[place]] for place in np.flatnonzero(order < len(parts)).tolist()})

    def extent(self, place: int) -> Extent:
        return self.parts.get(place) or Extent(int(self.units[place]))


def extent_sizes(line: Line, sizes: Ints) -> Ints:
    found = sizes[line.units]
    for place, part in line.parts.items():
        found[place] = max(part.remnant.size if part.remnant else (part.stop or found[place]) - part.start, 1)
    return found


def format_1_plan(reading: Reading, pass_index: int) -> PassPlan:
    """Lane l of n goes through the units l, l + n, ... of the pass's shuffled queue."""
    visits, settings = reading.layout.format_1_units(), reading.settings
    units = np.arange(reading.stream.units) if visits is None else np.array([visit.unit for visit in visits])
    lanes = reading.format_1_lanes(len(units))
    return PassPlan(
        units=reading.stream.units,
        line=packed_ints(units, ascending=True),
        parts=[(place, Extent(*visit[:3])) for place, visit in enumerate(visits or ()) if visit.start or visit.stop],
        lanes=lanes,
        seed_parts=[settings.seed, reading.name, "units", pass_index] if settings.shuffle else None,
        piece_rows=min(reading.format_1_rows(lanes) // lanes, MOST_PIECE_ROWS),
        wanted_lanes=lanes,
        view=reading.stream.view(),
    )


def lanes_that_fit(wanted_lanes: int, layout: Layout) -> int:
    return min(max(wanted_lanes * _OPEN_BYTES_PER_LANE // max(layout.open_bytes(), 1), 1), wanted_lanes)


def make_plan(
    reading: Reading,
    whole_units: Ints,
    parts: list[Extent],
    wanted_lanes: int,
    rows: int,
    seed: list[int | str],
    held: list[HeldRun],
) -> PassPlan:
    """The plan for these extents, for rounds of so many rows."""
    layout, shuffle = reading.layout, reading.settings.shuffle
    lanes = lanes_that_fit(wanted_lanes, layout)
    borders, entries = [], []
    if shuffle and layout.files:
        ranks = ranks_by_name(reading)
        line = _cut(_around(held, Line.of(whole_units, parts, ranks)), reading, lanes, ranks)
        borders = strata.lane_borders(extent_sizes(line, reading.sizes), lanes)
    else:
        # What was open at a revision goes on first. Shuffled, the lanes take the rest in any order.
        whole_units = whole_units[permutation(len(whole_units), key(*seed))] if shuffle and parts else whole_units
        line = Line(np.array([*(part.unit for part in parts), *whole_units.tolist()], np.int64), dict(enumerate(parts)))
        lanes, line = min(lanes, len(line.units)), _around(held, line)
    lanes = len(borders) - 1 if borders else lanes
    plan = PassPlan(
        units=reading.stream.units,
        line=packed_ints(line.units, ascending=True),
        parts=list(line.parts.items()),
        lanes=lanes,
        borders=borders,
        seed_parts=seed if shuffle and (borders or not parts) else None,
        piece_rows=min(max(rows // max(lanes, 1), 1), MOST_PIECE_ROWS),
        wanted_lanes=wanted_lanes,
        view=reading.stream.view(),
    )
    if borders:
        courses = Courses(plan)
        entries = [
            _entry(reading, (line.extent(place) for place in courses.places(lane)), phase)
            for lane, phase in enumerate(strata.phases(lanes, key(*seed, "entries")))
        ]
    return plan.model_copy(update={"entries": entries if any(entries) else []})


def ranks_by_name(reading: Reading) -> Ints:
    """Names usually sort by dump, language or date. They are those below the data's folder, which may move."""
    files, units = reading.recogniser.files or [("", "")], range(reading.stream.units)
    return np.argsort(sorted(units, key=lambda unit: files[unit % len(files)][0]))  # A repeat has more units.


def _around(held: list[HeldRun], line: Line) -> Line:
    """The line with each whole unit cut so that its runs of held-out rows are extents. Its parts are cut so already."""
    runs = defaultdict(list)
    for run in held:
        runs[run.unit].append(run)
    cut = {
        place: list(_extents_around(runs[unit], unit))
        for place in np.flatnonzero(np.isin(line.units, [unit for unit in runs if unit is not None])).tolist()
        if line.extent(place) == Extent(unit := int(line.units[place]))
    }
    counts = np.ones(len(line.units), np.int64)
    counts[list(cut)] = [len(extents) for extents in cut.values()]
    firsts, extents = offsets_of(counts), {place: [part] for place, part in line.parts.items()} | cut
    parts = {int(firsts[place]) + at: each for place, own in extents.items() for at, each in enumerate(own)}
    return Line(line.units.repeat(counts), parts)


def _extents_around(runs: list[HeldRun], unit: int) -> Iterator[Extent]:
    start: int | None = 0
    for run in runs:
        if start is not None and start < run.start:
            yield Extent(unit, start, run.start)
        yield Extent(unit, run.start, start := run.stop, held=run.held)
    if start is not None:
        yield Extent(unit, start)


def _cut(line: Line, reading: Reading, lanes: int, ranks: Ints) -> Line:
    """The line with its largest extents in parts. Fewer than two files for each lane are opened for that."""
    layout, kept, parts = reading.layout, np.ones(len(line.units), bool), dict(line.parts)
    added = []
    counts = strata.parts_for_lanes(extent_sizes(line, reading.sizes), lanes)
    extents = {place: line.extent(place) for place in counts}
    extents = {place: each for place, each in extents.items() if not (each.remnant or each.held)}
    extents = {place: each for place, each in extents.items() if layout.is_divisible(each.unit)}
    units = list({extent.unit: None for extent in extents.values()})
    borders = dict(zip(units, (side_by_side if layout.is_remote else map)(layout.borders, units), strict=True))
    for place, extent in extents.items():
        stop = extent.stop or int(reading.sizes[extent.unit])
        cuts = strata.even_cuts(extent.start, stop, counts[place], borders[extent.unit])
        added += [Extent(extent.unit, *each) for each in zip([extent.start, *cuts], [*cuts, extent.stop], strict=True)]
        kept[place] = False
        parts.pop(place, None)
    kept[list(parts)] = False
    return Line.of(line.units[kept], [*parts.values(), *added], ranks) if added else line


def _entry(reading: Reading, course: Iterable[Extent], phase: float) -> int:
    first = next((extent for extent in course if not extent.remnant), None)
    if first is None or first.held or not reading.layout.is_divisible(first.unit):
        return 0
    size = (first.stop or int(reading.sizes[first.unit])) - first.start
    return first.start + offset if size >= strata.LEAST_BYTES and (offset := math.floor(phase * size)) else 0
