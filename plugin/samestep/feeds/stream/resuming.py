"""Makes a saved source ready to be read, once it is opened."""

from samestep.errors import Changed, StateError
from samestep.feeds.stream import starts
from samestep.feeds.stream.bad_units import of_format_1
from samestep.feeds.stream.courses import Courses
from samestep.feeds.stream.holdout import changed_holdout, chosen, require_sound
from samestep.feeds.stream.reading import Reading
from samestep.state.loader import SourceState


def resumed(saved: SourceState, reading: Reading) -> SourceState:
    """The state in the present format. It is refused if it is of other data."""
    reading.pin(saved.data.pins if saved.data else {})
    if saved.data and (found := reading.recogniser.differences(saved.data) + changed_holdout(saved, reading)):
        raise Changed.in_(found)
    start, changes = saved.round, {"data": reading.recogniser.fingerprint, "is_format_1": False}
    if saved.holdout is None or saved.holdout.rows != reading.holdout:
        changes["holdout"] = chosen(reading)
    else:
        require_sound(saved.holdout, reading.stream.units)
    if start is None:
        if saved.samples:
            raise StateError("The state is damaged: a source has samples, but no place. Use another checkpoint.")
        return saved.model_copy(update=changes)
    if saved.is_format_1:
        start = starts.prepared(start, reading, 1.0, None)
        assert start.plan is not None
        courses = Courses(start.plan)
        if reading.stream.values_changed_since_format_1:
            changes["digests"] = []
        if reading.stream.format_1_rows(dropped=False) is not None:
            start = start.model_copy(update={"row_set": "format 1"})
        until_pass = start.pass_index + bool(start.number or saved.digests)
        changes |= {"round": start, "bad_units": of_format_1(saved.bad_units, courses, until_pass)}
    if start.plan:
        Courses(start.plan).require_sound(reading.viewed(start.plan.view).stream.units, start.cursors)
    if start.cells > saved.samples * reading.settings.sample_cells:
        raise StateError("The state is damaged: its sources do not fit its position. Use another checkpoint.")
    return saved.model_copy(update=changes)
