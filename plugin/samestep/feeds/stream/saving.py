"""The sources' states at an index of the order, and how saved ones differ from the present data."""

from collections.abc import Callable
from functools import partial

from samestep.feeds.stream.holdout import changed_holdout
from samestep.feeds.stream.lineup import capped_before, weights_until
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.rounds import Rounds
from samestep.order.mixing import Phase, active_at
from samestep.state.loader import SourceState


def snapshot(planner: Planner, index: int) -> Callable[[], list[SourceState]]:
    """Gives the states as they are now, even if the planner has gone on by then."""
    states = list(map(Rounds.snapshot, planner.rounds, planner.turns.counts(index)))
    active, caps, weighting = active_at(planner.phases, index), planner.caps, planner.weighting

    def finished(source: int) -> SourceState:
        state, reading = states[source](), planner.rounds[source].reading
        # A hook takes a state before it loads the one that rests a source.
        is_known = source in active and (index or reading.is_open or reading.can_open())
        changes = {
            "data": state.data or (reading.recogniser.fingerprint if is_known else None),
            "weights": weights_until(weighting.phases, source, index),
            "size": weighting.sizes.get(reading.name),
            "capped": capped_before(caps, weighting.mix, source, index),
        }
        return state.model_copy(update=changes)

    return lambda: list(map(finished, range(len(states))))


def in_use(readings: list[Reading], phases: list[Phase], index: int) -> list[int]:
    """Also the sources that get a weight later, if their files are there. It is better to refuse them now than then."""
    active, later = active_at(phases, index), [phase.shares for phase in phases if phase.start > index]
    return [
        source
        for source, reading in enumerate(readings)
        if source in active or (any(shares[source] for shares in later) and reading.can_open())
    ]


def with_changed_data(findings: list[str], saved: dict[str, SourceState], readings: list[Reading]) -> list[str]:
    """The findings and those about the data. If there are none, the readings keep the pins of the saved states."""
    found, undo = [*findings], []
    for reading in readings:
        if (state := saved.get(reading.name)) and state.data and not state.before:
            undo.append(partial(reading.pin, reading.pins))
            reading.pin(state.data.pins)
            found += changed_holdout(state, reading) or reading.recogniser.differences(state.data)
    for each in undo if found else ():
        each()
    return found
