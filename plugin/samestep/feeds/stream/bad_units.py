"""The record of extents that `skip_bad_units` has cut short."""

from collections.abc import Iterable

from samestep.errors import DataError
from samestep.feeds.stream.courses import Courses
from samestep.sources import Stream, Visit
from samestep.state.rounds import BadUnit, Extent

_NAMES_SHOWN = 5


def recorded_end(bad_units: Iterable[BadUnit], visit: Visit, pass_index: int) -> BadUnit | None:
    """Where an extent is recorded to end in a pass."""
    ends = (
        bad
        for bad in bad_units
        if (bad.unit, bad.start) == visit[:2]
        and bad.pass_index <= pass_index
        and (bad.until_pass is None or pass_index < bad.until_pass)
    )
    return min(ends, key=lambda bad: bad.row, default=None)


def with_new(bad_units: list[BadUnit], new: list[BadUnit], oldest_pass: int) -> list[BadUnit]:
    """Damage that is found again in every pass does not make the record grow."""
    again = {bad.unit for bad in new}
    kept = (bad for bad in bad_units if bad.unit not in again or bad.until_pass is None or bad.until_pass > oldest_pass)
    return [*kept, *new]


def of_format_1(bad_units: list[BadUnit], courses: Courses, until_pass: int) -> list[BadUnit]:
    """Format 1 also recorded units during an outage. So its records end with the pass that is under way."""
    parts = dict(courses.plan.parts)
    sound = [bad for bad in bad_units if bad.unit < len(courses.line)]
    extents = [parts.get(bad.unit) or Extent(int(courses.line[bad.unit])) for bad in sound]
    return [
        bad._replace(unit=extent.unit, start=extent.start, until_pass=until_pass)
        for bad, extent in zip(sound, extents, strict=True)
    ]


def refuse_many_bad_units(stream: Stream, bad_units: Iterable[BadUnit], all_units: int) -> None:
    """Much damage is rarely damage: more often the files are read in the wrong way, or their copy is not finished.

    Records of format 1 may be of sound units, so they are left out.
    """
    units = list(dict.fromkeys(bad.unit for bad in bad_units if bad.pieces is not None))
    limit = max(1, min(all_units // 3, 10), all_units // 100)
    if len(units) > limit:
        names = "; ".join(map(stream.unit_name, units[:_NAMES_SHOWN]))
        raise DataError(
            f"{len(units)} of {all_units} units are damaged, and skip_bad_units leaves out at most {limit}. Among "
            f"them are {names}. Run without skip_bad_units to see the cause, then repair the files or remove them."
        )
