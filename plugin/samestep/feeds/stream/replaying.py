"""Gets to an index of the order by reading up to it, from a state or from the beginning."""

import numpy as np
from tqdm import tqdm

from samestep.feeds.feed import Sample
from samestep.feeds.stream.batches import rows_at
from samestep.feeds.stream.lineup import unread
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Rounds
from samestep.runtime.settings import Settings
from samestep.state.loader import SourceState
from samestep.state.rounds import RoundStart

_STRIDE = 8192


def rewound(source: SourceState) -> SourceState:
    """A source at its beginning, with what holds for any pass. A run that began under format 1 keeps that order."""
    start = RoundStart(order=source.round.order if source.round else 2)
    kept = {"bad_units": source.bad_units, "count": source.count, "holdout": source.holdout}
    return unread(source.name).model_copy(update={"round": start, **kept})


def replay(planner: Planner, index: int, show_progress: bool) -> None:
    """Read up to an index and keep nothing before it."""
    total = index - planner.anchor
    with tqdm(desc="samestep: replaying", total=total, unit=" samples", delay=2, disable=not show_progress) as bar:
        while planner.anchor < index:
            target = min(planner.anchor + _STRIDE, index)
            bar.update(target - planner.anchor)
            planner.plan(target, [(target, target + 1)])


def replayed_samples(planner: Planner, start: int, stop: int, settings: Settings) -> list[Sample]:
    """A range of the order, from a planner of this process alone."""
    try:
        replay(planner, start, show_progress=True)
        planner.plan(start, [(start, stop)])
        if stop > planner.turns.end:
            raise planner.run_dry()
        indices = np.arange(start, stop)
        rows = rows_at(planner, indices, settings)
    finally:
        planner.stop()
    found = list(map(Rounds.origins, planner.rounds, planner.turns.counts(start), planner.turns.counts(stop)))
    places = zip(*(each.tolist() for each in planner.turns.at(indices)), strict=True)
    origins = [found[source][sample] for source, sample in places]
    return list(map(Sample, range(start, stop), rows, origins))
