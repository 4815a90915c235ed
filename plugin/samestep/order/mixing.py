"""Mixing sources by weight: which source fills each index of the order."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from samestep.order.arrays import Ints


class Phase(NamedTuple):
    """From index `start` on, the sources have these shares. Before it they were owed `owed` samples."""

    start: int
    shares: tuple[float, ...]
    owed: tuple[float, ...]


class Cap(NamedTuple):
    """At this index a source had no sample left within its `max_passes`. `counts` are all sources' samples by then."""

    index: int  # type: ignore[assignment]
    counts: Sequence[float]


def phase_at(phases: list[Phase], index: int) -> Phase:
    return phases[max(bisect_right(phases, index, key=lambda phase: phase.start) - 1, 0)]


def active_at(phases: list[Phase], index: int) -> list[int]:
    """The sources that have a share at an index."""
    return [source for source, share in enumerate(phase_at(phases, index).shares) if share]


def rebased(phases: list[Phase], index: int, counts: list[int]) -> list[Phase]:
    """The phases from an index on, when no source is ahead of its share there or behind it."""
    found = [Phase(index, phase_at(phases, index).shares, tuple(map(float, counts)))]
    for start, shares, _ in phases:
        if start > index:
            found.append(phase_after(found[-1], start, shares))
    return found


def share_at(phases: list[Phase], source: int, sample: int) -> float:
    """A source's share when it gives one of its samples. Phases that have not begun by then make no difference."""
    with_share = [phase for phase in phases if phase.shares[source]]
    begun = [phase for phase in with_share if phase.owed[source] <= sample - 1] or with_share[:1]
    return begun[-1].shares[source] if begun else 1.0


def phase_after(last: Phase, start: int, shares: tuple[float, ...]) -> Phase:
    owed = tuple(o + share * (start - last.start) for o, share in zip(last.owed, last.shares, strict=True))
    return Phase(start, shares, owed)


def with_caps(phases: list[Phase], caps: Mapping[int, Cap]) -> list[Phase]:
    """The phases when the other sources take over from each capped one. If none is left, all shares are 0."""
    first, counts = min((cap.index for cap in caps.values()), default=math.inf), dict(caps.values())
    found = [phase for phase in phases if phase.start < first]
    for start in sorted({phase.start for phase in phases[len(found) :]} | counts.keys()):
        weights = [
            0.0 if source in caps and caps[source].index <= start else share
            for source, share in enumerate(phase_at(phases, start).shares)
        ]
        shares = tuple(weight / (math.fsum(weights) or 1) for weight in weights)
        if start in counts:
            found.append(Phase(start, shares, tuple(map(float, counts[start]))))
        else:
            found.append(phase_after(found[-1], start, shares))
    return found


def expected_caps(phases: list[Phase], limits: Mapping[int, float], known: Mapping[int, Cap]) -> dict[int, Cap]:
    """The `known` caps and those to come, if each of some sources ends after so many samples."""
    caps = dict(known)
    while True:
        current, ends = with_caps(phases, caps), []
        for phase, stop in zip(current, [*(later.start for later in current[1:]), math.inf], strict=True):
            for source, limit in limits.items():
                if share := phase.shares[source]:
                    index = phase.start + math.ceil(max(limit - phase.owed[source], 0) / share)
                    ends += [(index, source, phase)] * (index < stop)
        if not ends:
            return caps
        index, source, phase = min(ends)
        caps[source] = Cap(index, phase_after(phase, index, phase.shares).owed)


class _Known(NamedTuple):
    """The turns that are worked out, from the index `first` on."""

    first: int
    first_counts: Ints
    sources: Ints
    samples: Ints

    def counts(self, index: int) -> list[int]:
        taken = np.bincount(self.sources[: index - self.first], minlength=len(self.first_counts))
        counts: list[int] = (self.first_counts + taken).tolist()
        return counts


class Turns:
    """The sources' turns from some index on, given how many samples each has had by then.

    Of the sources that are behind their share, the one that will first be a whole sample behind goes next. With
    constant weights that keeps every source within one sample of its share.
    """

    def __init__(self, phases: list[Phase], index: int, counts: list[int]) -> None:
        self._phases, self._is_mix = phases, len(counts) > 1
        self.removed = index - sum(counts)
        """The samples of sources that a revision has removed."""
        self.end = next((phase.start for phase in phases if not any(phase.shares)), 2**62)
        """The index at which no source is left."""
        # Replaced in one assignment, so that an interrupt or a signal handler never finds it half changed.
        self._known = _Known(index, np.array(counts, np.int64), np.empty(0, np.int64), np.empty(0, np.int64))

    def counts(self, index: int) -> list[int]:
        """How many samples each source has before an index."""
        return self._reach(index).counts(index) if self._is_mix else [index - self.removed]

    def at(self, indices: Ints) -> tuple[Ints, Ints]:
        """The source of each index, and which of that source's samples it holds."""
        if not self._is_mix:
            return np.zeros_like(indices), indices - self.removed
        known = self._reach(int(indices.max()) + 1)
        return known.sources[indices - known.first], known.samples[indices - known.first]

    def covered(self, available: list[int], first: int, horizon: int) -> int:
        """The next index from `first` on whose source has no sample `available`. A mix stops at `horizon`."""
        if not self._is_mix:
            return available[0] + self.removed
        if first >= (horizon := min(horizon, self.end)):
            return horizon
        sources, samples = self.at(np.arange(first, horizon))
        missing = np.flatnonzero(samples >= np.array(available)[sources])
        return first + int(missing[0]) if len(missing) else horizon

    def changed(self, phases: list[Phase], index: int) -> "Turns":
        """The turns under phases that differ from the present ones from an index on."""
        first, counts, sources, samples = self._reach(index)
        turns = Turns(phases, first, counts.tolist())
        turns._known = _Known(first, counts, sources[: index - first], samples[: index - first])
        return turns

    def forget(self, index: int) -> None:
        """No index below this one will be asked for again."""
        counts = np.array(self.counts(index))
        first, _, sources, samples = self._known
        self._known = _Known(index, counts, sources[index - first :], samples[index - first :])

    def _reach(self, stop: int) -> _Known:
        known = self._known
        while (start := known.first + len(known.sources)) < stop:
            number = bisect_right(self._phases, start, key=lambda phase: phase.start)
            end = max(stop, start + 1024)
            end = min(end, self._phases[number].start) if number < len(self._phases) else end
            sources, samples = _take_turns(self._phases[number - 1], known.counts(start), start, end)
            known = self._known = known._replace(
                sources=np.concatenate([known.sources, sources]), samples=np.concatenate([known.samples, samples])
            )
        return known


def _take_turns(phase: Phase, counts: list[int], start: int, stop: int) -> tuple[list[int], list[int]]:
    """Fill the indices from `start` to `stop`, and advance `counts`. Times count from the phase's start."""
    _, shares, owed = phase
    ahead = [((counts[i] - owed[i]) / share, i) for i, share in enumerate(shares) if share]
    heapify(ahead)
    behind: list[tuple[float, int]] = []
    sources, samples = [], []
    for now in range(start - phase.start + 1, stop - phase.start + 1):
        while ahead and ahead[0][0] < now:
            i = heappop(ahead)[1]
            heappush(behind, ((counts[i] + 1 - owed[i]) / shares[i], i))
        i = heappop(behind or ahead)[1]
        sources.append(i)
        samples.append(counts[i])
        counts[i] += 1
        heappush(ahead, ((counts[i] - owed[i]) / shares[i], i))
    return sources, samples
