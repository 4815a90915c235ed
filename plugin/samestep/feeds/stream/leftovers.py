"""Works out what is left of a pass, from its plan and its open round. It reads no file."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.intake import Intake
from samestep.feeds.stream.pacing import bytes_into_extent
from samestep.feeds.stream.requests import Run, Trip
from samestep.feeds.stream.trained import Rest, later_rows, trained_of
from samestep.order.arrays import Ints
from samestep.order.packing import Segments
from samestep.state.rounds import Cursor, Extent, Remnant, RoundStart, Trained


class Left(NamedTuple):
    whole_units: Ints
    parts: list[Extent]


class Taken(NamedTuple):
    """The rows that the open round has of one extent."""

    run: Run
    numbers: list[int]
    rests: list[Rest]
    check: tuple[int, str] | None


def taken_by_extent(intake: Intake, segments: Segments, cell: int) -> dict[tuple[int, int], Taken]:
    """By lane and place, when training has come to a cell."""
    rests = [Rest(length, []) for length in intake.tokens.tolist()]
    left = (values[segments.cells >= cell].tolist() for values in segments[:3])
    for row, start, length in sorted(zip(*left, strict=True)):
        ranges = rests[row].ranges
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, start + length))
    checks = {(lane, place): (row, digest) for lane, place, row, digest in intake.checks}
    return {
        run[:2]: Taken(run, intake.numbers[start:stop].tolist(), rests[start:stop], checks.get(run[:2]))
        for run, start, stop in zip(intake.runs, intake.offsets[:-1], intake.offsets[1:], strict=True)
    }


def what_is_left(start: RoundStart, courses: Courses, trip: Trip, sizes: Ints) -> Left:
    """At the start of a round, when only the lanes change. Begun extents go on from their cursors."""
    whole_units, begun, waiting = _unfinished(start, courses, trip, sizes, {})
    parts = [part for each in begun for part in _split(each.extent, each.remnant, each.remnant.cursor.reach, sizes)]
    return _left(whole_units, parts + waiting)


def what_is_untrained(
    start: RoundStart, courses: Courses, trip: Trip, sizes: Ints, taken: dict[tuple[int, int], Taken]
) -> Left:
    """Within a round that has `taken` some rows. The remnants hold under other filters, where they can."""
    whole_units, begun, waiting = _unfinished(start, courses, trip, sizes, taken)
    parts = list[Extent]()
    for extent, remnant, own in begun:
        if rest := _revised(remnant, own):
            parts += _split(extent, rest, (own.run.reach or None) if own else remnant.cursor.reach, sizes)
    # Those that no lane has come to may still have the cursors of a change of lanes.
    parts += [part._replace(remnant=part.remnant and _revised(part.remnant, None)) for part in waiting]
    return _left(whole_units, parts)


class _Begun(NamedTuple):
    extent: Extent
    remnant: Remnant
    """From the round's start on."""
    taken: Taken | None


def _unfinished(
    start: RoundStart, courses: Courses, trip: Trip, sizes: Ints, taken: dict[tuple[int, int], Taken]
) -> tuple[list[Ints], list[_Begun], list[Extent]]:
    """The whole units that no lane has come to, the extents that are begun, and the other extents."""
    units, begun, waiting = [], [], list[Extent]()
    places = defaultdict(set)
    for lane, place in taken:
        places[lane].add(place)
    for lane, cursor in enumerate(start.cursors):
        if cursor is None:
            continue
        course, first = courses[lane], cursor.extents_done
        own = places[lane] | {first}
        for place in sorted(own):
            extent, (piece_rows, piece_bytes, seed_parts) = course[place], trip.pieces_of(course, place)
            size = extent.remnant.size if extent.remnant else (extent.stop or int(sizes[extent.unit])) - extent.start
            size -= bytes_into_extent(start, lane) if place == first else 0
            remnant = extent.remnant or Remnant(Cursor(), 0, piece_rows, piece_bytes, seed_parts)
            at = cursor if place == first and cursor != Cursor(first) else remnant.cursor
            remnant = remnant._replace(cursor=at._replace(extents_done=0), size=max(size, 1))
            begun.append(_Begun(extent, remnant, taken.get((lane, place))))
        later = {place for place in course.parts if place > first} - own
        waiting += [course[place] for place in sorted(later)]
        units.append(np.delete(course.units[first:], [place - first for place in own | later]))
    return units, begun, waiting


def _left(whole_units: list[Ints], parts: list[Extent]) -> Left:
    unread = np.array([part.unit for part in parts if part == Extent(part.unit)], np.int64)
    return Left(np.sort(np.concatenate([*whole_units, unread])), [part for part in parts if part != Extent(part.unit)])


def _revised(remnant: Remnant, taken: Taken | None) -> Remnant | None:
    """The remnant without what is trained on. None if that was all of it."""
    cursor, rests, numbers = remnant.cursor, taken.rests if taken else [], taken.numbers if taken else []
    if taken and not taken.run.is_open and not any(rest.ranges for rest in rests):
        return None
    if not remnant.given and min(numbers, default=0) >= 0 and (cursor.number is not None or not cursor.row):
        stored = _trained(remnant.stored, cursor.number or 0, dict(zip(numbers, rests, strict=True)))
        origin = remnant.origin if cursor.restart is None else cursor.restart
        return remnant._replace(cursor=Cursor(), origin=origin, stored=stored)
    given = _trained(remnant.given, cursor.row, dict(enumerate(rests, taken.run.first if taken else 0)))
    return remnant._replace(given=given, check=taken.check if taken and taken.check else remnant.check)


def _trained(earlier: Trained | None, before: int, rests: dict[int, Rest]) -> Trained:
    before = max(before, earlier.before if earlier else 0)
    later = (later_rows(earlier) if earlier else {}) | {row: rest for row, rest in rests.items() if rest.length}
    return trained_of(
        before, {n: rest for n, rest in later.items() if n >= before and rest.ranges != [(0, rest.length)]}
    )


def _split(extent: Extent, remnant: Remnant, reach: int | None, sizes: Ints) -> Iterator[Extent]:
    """What has not been read at all becomes a plain extent, which any number of lanes can share."""
    trained = [each for each in (remnant.stored, remnant.given) if each and (each.before or later_rows(each))]
    may_be_cut = not (extent.remnant or extent.held)
    if not (trained or remnant.cursor.row):
        yield extent._replace(remnant=None)
    elif reach and may_be_cut and (unread := (extent.stop or int(sizes[extent.unit])) - reach) > 0:
        yield extent._replace(stop=reach, remnant=remnant._replace(size=max(remnant.size - unread, 1)))
        yield extent._replace(start=reach)
    else:
        yield extent._replace(remnant=remnant)
