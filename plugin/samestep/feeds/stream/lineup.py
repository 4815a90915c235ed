"""The sources and the weights of a mix, against those that a state was saved with."""

from typing import Any

from samestep.feeds.feed import ONLY_SOURCE
from samestep.feeds.stream.reading import Reading
from samestep.order.keys import key
from samestep.order.mixing import Phase
from samestep.state.loader import Before, SourceState, Weights

_LISTED_WEIGHTS = 8


def weights_until(phases: list[Phase], source: int, index: int) -> Weights:
    history = [(phase.start, phase.shares[source]) for phase in phases if phase.start < index]
    return Weights(history[-_LISTED_WEIGHTS:], f"{key(*map(str, history[:-_LISTED_WEIGHTS])):x}")


def changed_weights(sources: list[SourceState], phases: list[Phase], index: int) -> list[str]:
    """A finding if the weights differ for the part that is trained on. One weight changes every source's share."""
    pairs = {s.name: (s.weights or Weights([], ""), weights_until(phases, i, index)) for i, s in enumerate(sources)}
    changed = [
        f"{name!r} had {_shares(old)} and now has {_shares(new)}" for name, (old, new) in pairs.items() if old != new
    ]
    return [f"weights for the part already trained on: {'; '.join(changed)}"] if changed else []


def lined_up(
    saved: list[SourceState], order: dict[str, Any], readings: list[Reading], shares: tuple[float, ...]
) -> tuple[list[SourceState], list[SourceState], list[str]]:
    """For a revision: each present source's state, the states of the removed ones, and what a user should know."""
    count = sum(not source.is_removed for source in saved)
    left = {
        s.name: s.model_copy(
            update={"before": s.before or Before(name=s.name, order=order, sources=count), "count": None}
        )
        for s in saved
    }
    heirs = _heirs(left, [reading for reading, share in zip(readings, shares, strict=True) if share], readings)
    states, notes = [], []
    for reading, share in zip(readings, shares, strict=True):
        name = reading.name
        state = left.pop(heirs.get(name, name), None)
        if state is None or state.is_removed:
            notes.append(f"{name!r} {'returns at its place' if state else 'is new'}, with {share:.1%} of the samples")
        elif state.name != name:
            notes.append(f"{state.name!r} goes on as {name!r}")
        if state and not state.is_removed and state.weights and state.weights.latest[-1:]:
            was = state.weights.latest[-1][1]
            notes += [f"{name!r} had {was:.1%} of the samples, and now has {share:.1%}"] * (was != share)
        states.append((state or unread(name)).model_copy(update={"name": name, "is_removed": False}))
    notes += [f"{name!r} is removed, and keeps its place" for name, state in left.items() if not state.is_removed]
    return states, [state.model_copy(update={"is_removed": True}) for state in left.values()], notes


def unread(name: str) -> SourceState:
    return SourceState(name=name, data=None, samples=0, passes=0)


def _heirs(saved: dict[str, SourceState], active: list[Reading], readings: list[Reading]) -> dict[str, str]:
    """A lone source has no name of its own. So when it joins a mix or is left of one, it is known by its data."""
    names = {reading.name for reading in readings}
    scores = [
        (_likeness(state, reading), reading.name, name)
        for reading in active
        for name, state in saved.items()
        if ONLY_SOURCE in (name, reading.name) and name not in names and reading.name not in saved
    ]
    return {new: old for score, new, old in sorted(scores)[-1:] if any(score)}


def _likeness(state: SourceState, reading: Reading) -> tuple[int, ...]:
    """Nothing but zeros if they have nothing in common."""
    data, recogniser = state.data, reading.recogniser
    if data is None:
        return 0, 0, 0
    if not (data.units_are_files and reading.layout.files):
        return 0, not recogniser.differences(data), recogniser.continues(data)
    files = recogniser.compare_files(data)
    kept = int((files.places >= 0).sum())
    return 0 if files.have_moved else kept, not recogniser.differences(data), kept


def _shares(weights: Weights) -> str:
    listed = (f"{100 * share:.6g}%" + f" from position {start}" * bool(start) for start, share in weights.latest)
    return ", then ".join(listed) or "no share"
