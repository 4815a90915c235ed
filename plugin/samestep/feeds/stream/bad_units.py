"""The record of units that `skip_bad_units` has cut short."""

from collections.abc import Iterable

from samestep.errors import DataError
from samestep.sources import Stream
from samestep.state.loader import BadUnit, SourceState

_NAMES_SHOWN = 5


def last_rows(bad_units: Iterable[BadUnit], unit: int, pass_index: int) -> list[int]:
    """The rows at which a unit is recorded to end in a pass."""
    return [
        bad.row
        for bad in bad_units
        if bad.unit == unit and bad.pass_index <= pass_index and (bad.until_pass is None or pass_index < bad.until_pass)
    ]


def saved_bad_units(saved: SourceState) -> list[BadUnit]:
    """Format 1 also recorded units during an outage. So its records end with the pass that is under way."""
    if not (saved.is_format_1 and saved.round):
        return [*saved.bad_units]
    until_pass = saved.round.pass_index + bool(saved.round.number or saved.digests)
    return [bad._replace(until_pass=until_pass) for bad in saved.bad_units]


def refuse_many_bad_units(stream: Stream, bad_units: Iterable[BadUnit]) -> None:
    """Much damage is rarely damage: more often the files are read in the wrong way, or their copy is not finished."""
    units = list(dict.fromkeys(bad.unit for bad in bad_units if bad.until_pass is None))
    limit = max(1, min(stream.units // 3, 10), stream.units // 100)
    if len(units) > limit:
        names = "; ".join(map(stream.unit_name, units[:_NAMES_SHOWN]))
        raise DataError(
            f"{len(units)} of {stream.units} units are damaged, and skip_bad_units leaves out at most {limit}. Among "
            f"them are {names}. Run without skip_bad_units to see the cause, then repair the files or remove them."
        )
