"""The sources and the weights of a mix, against those that a state was saved with."""

from itertools import count
from typing import Any

from samestep.errors import StateError
from samestep.feeds.feed import ONLY_SOURCE
from samestep.feeds.stream.reading import Reading
from samestep.order.keys import key
from samestep.order.mixing import Cap, Phase
from samestep.order.skips import Skips
from samestep.order.weights import Mix
from samestep.state.loader import Before, Capped, LoaderState, Revision, SourceState, Weights
from samestep.state.rounds import RoundStart

_LISTED_WEIGHTS = 8
_FORMER = "former data "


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


def caps_of(sources: list[SourceState]) -> dict[int, Cap]:
    return {
        number: Cap(capped.index, [capped.samples.get(each.name, 0) for each in sources])
        for number, source in enumerate(sources)
        if (capped := source.capped)
    }


def capped_before(caps: dict[int, Cap], mix: Mix, source: int, index: int) -> Capped | None:
    """A source's cap as a state holds it. One that lies ahead is left out, and is found again."""
    if (cap := caps.get(source)) is None or cap.index >= index:
        return None
    samples = dict(zip(mix.sources, map(int, cap.counts), strict=True))
    return Capped(index=cap.index, passes=mix.max_passes[source] or 0, samples=samples)


def changed_caps(
    sources: list[SourceState], max_passes: list[int | None], sample_cells: int, latest: Revision | None
) -> list[str]:
    """A finding for each source that would have stopped elsewhere since the latest revision."""
    found = []
    for source, most in zip(sources, max_passes, strict=True):
        start, name = source.round, f"max_passes of {source.name!r}"
        if source.capped and source.capped.passes != most:
            found.append(f"{name}: it was reached at {source.capped.passes}, and is now {most or 'unset'}")
        elif most and start and source.samples > (latest.samples.get(source.name, 0) if latest else 0):
            begun = start.pass_index + (source.samples * sample_cells > start.pass_start_cells)
            found += [f"{name}: {begun} passes are begun, and it is now {most}"] * (begun > most)
    return found


def new_revision(saved: LoaderState, index: int) -> Revision:
    """A revision at the state's own index, with the tokens so far. Its samples and changes are still to be found."""
    pack, skips = saved.order.get("pack"), Skips(saved.skipped)
    length = pack.get("seq_length") if isinstance(pack, dict) else None
    earlier = [(skips.reached(each.position), each.tokens) for each in saved.revisions]
    start, tokens = earlier[-1] if earlier else (0, 0)
    tokens += (index - start) * (length if isinstance(length, int) else 0)
    return Revision(position=saved.position, samples={}, changes=[], tokens=tokens, earlier_tokens=earlier)


def lined_up(
    saved: LoaderState, readings: list[Reading], in_use: list[Reading], shares: tuple[float, ...]
) -> tuple[list[SourceState], list[SourceState], list[str]]:
    """For a revision: each present source's state, the states of the removed ones, and what a user should know."""
    sources = sum(not source.is_removed for source in saved.sources)
    before: dict[str, Any] = {"order": saved.order, "sources": sources, "epoch": saved.epoch if sources == 1 else 0}
    outdated = dict.fromkeys(("count", "size", "capped"))
    left = {
        s.name: s.model_copy(update={"before": s.before or Before(name=s.name, **before)} | outdated)
        for s in saved.sources
    }
    if [reading.name for reading in readings] == [ONLY_SOURCE]:
        heirs = _heir_of_lone(left, readings[0])
    else:
        heirs = _heirs_in_mix(left, in_use, {reading.name for reading in readings})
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
            if was != share:
                notes.append(f"{name!r} had {was:.1%} of the samples, and now has {share:.1%}")
        if state is None and name == ONLY_SOURCE and len(readings) == 1:  # Its passes are the loader's epochs.
            state = unread(name).model_copy(update={"passes": saved.epoch, "round": RoundStart(pass_index=saved.epoch)})
        states.append((state or unread(name)).model_copy(update={"name": name, "is_removed": False}))
    notes += [f"{name!r} is removed, and keeps its place" for name, state in left.items() if not state.is_removed]
    return states, [state.model_copy(update={"is_removed": True}) for state in left.values()], notes


def unread(name: str) -> SourceState:
    return SourceState(name=name, data=None, samples=0, passes=0)


def _heir_of_lone(saved: dict[str, SourceState], reading: Reading) -> dict[str, str]:
    """A lone source has no name of its own, so it is known by its data. One that it replaces is renamed in `saved`."""
    old = _most_alike({name: _likeness(state, reading) for name, state in saved.items()})
    namesake = saved.get(ONLY_SOURCE)
    has_other_files = namesake and namesake.data and namesake.data.units_are_files and reading.layout.files
    if namesake and old != ONLY_SOURCE and (old or has_other_files):
        name = next(name for number in count(1) if (name := f"{_FORMER}{number}") not in saved)
        saved[name] = saved.pop(ONLY_SOURCE).model_copy(update={"name": name})
    return {ONLY_SOURCE: old} if old else {}


def _heirs_in_mix(saved: dict[str, SourceState], in_use: list[Reading], names: set[str]) -> dict[str, str]:
    """For the sources that were alone before, and so have a new name, their saved names."""
    heirs: dict[str, str] = {}
    for old, state in saved.items():
        if (old == ONLY_SOURCE or old.startswith(_FORMER)) and old not in names:
            new = (each for each in in_use if each.name not in saved and each.name not in heirs)
            if name := _most_alike({each.name: _likeness(state, each) for each in new}):
                heirs[name] = old
    return heirs


def _most_alike(scores: dict[str, tuple[int, ...]]) -> str | None:
    best = [name for name, score in scores.items() if any(score) and score == max(scores.values())]
    if len(best) > 1 and ONLY_SOURCE not in best:
        raise StateError(
            f"A source that is alone has no name, and its data is as much like {best[0]!r} as like {best[1]!r}. "
            f"When it joins a mix, name it {ONLY_SOURCE!r}. When it is all that is left of one, keep it in a mix."
        )
    return ONLY_SOURCE if ONLY_SOURCE in best else next(iter(best), None)


def _likeness(state: SourceState, reading: Reading) -> tuple[int, ...]:
    """A score of how much a saved source and a present one are alike. It is all zeros if they share nothing."""
    data, recogniser = state.data, reading.recogniser
    if data is None:
        return 0, 0, 0
    if not (data.units_are_files and reading.layout.files):
        # Any indexed data of the same length may go on from a state, so that tells nothing.
        is_as_long = data.identity.get("length", -1) == recogniser.fingerprint.identity.get("length")
        return 0, not recogniser.differences(data), not is_as_long and recogniser.continues(data)
    files = recogniser.compare_files(data)
    kept = int((files.places >= 0).sum())
    return 0 if files.have_moved else kept, not recogniser.differences(data), kept


def _shares(weights: Weights) -> str:
    listed = (f"{100 * share:.6g}%" + f" from position {start}" * bool(start) for start, share in weights.latest)
    return ", then ".join(listed) or "no share"
