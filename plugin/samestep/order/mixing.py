"""Mixing sources by weight: which source fills each index of the order."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from heapq import heapify, heappop, heappush
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.order.arrays import Ints

Weight = float | Mapping[int, float]


class Phase(NamedTuple):
    """From index `start` on, the sources have these shares. Before it they were owed `owed` samples."""

    start: int
    shares: tuple[float, ...]
    owed: tuple[float, ...]


@dataclass(frozen=True)
class Mix:
    """What `mix` returns. The sources are sorted by name."""

    sources: dict[str, Any]
    phases: list[Phase]


def mix(sources: Mapping[str, tuple[Any, Weight]]) -> Mix:
    """Data for a `Loader` that draws from each named source by its weight.

    A weight is a number, or a schedule `{position: weight}` that starts at 0. Weights need not add up to 1.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise ConfigError('mix() needs a dict such as {"web": (web, 0.7), "code": (code, 0.3)}.')
    for name, entry in sources.items():
        if not (isinstance(name, str) and isinstance(entry, tuple) and len(entry) == 2):
            raise ConfigError(f"The entry {name!r} of the mix must be a name with a pair (data, weight).")
    names = sorted(sources)
    schedules = [_schedule(name, sources[name][1]) for name in names]
    phases: list[Phase] = []
    weights = [Fraction()] * len(names)
    for start in sorted({start for schedule in schedules for start in schedule}):
        weights = [schedule.get(start, weight) for schedule, weight in zip(schedules, weights, strict=True)]
        if not (total := sum(weights)):
            raise ConfigError(f"All weights of the mix are 0 from position {start} on. One must be positive.")
        shares = tuple(float(weight / total) for weight in weights)
        if not phases:
            phases.append(Phase(0, shares, (0.0,) * len(names)))
        elif shares != phases[-1].shares:
            phases.append(_after(phases[-1], start, shares))
    return Mix({name: sources[name][0] for name in names}, phases)


def phase_at(phases: list[Phase], index: int) -> Phase:
    return phases[max(bisect_right(phases, index, key=lambda phase: phase.start) - 1, 0)]


def rebased(phases: list[Phase], index: int, counts: list[int]) -> list[Phase]:
    """The phases from an index on, when no source is ahead of its share there or behind it."""
    found = [Phase(index, phase_at(phases, index).shares, tuple(map(float, counts)))]
    for start, shares, _ in phases:
        if start > index:
            found.append(_after(found[-1], start, shares))
    return found


def share_at(phases: list[Phase], source: int, sample: int) -> float:
    """A source's share when it gives one of its samples. Phases that have not begun by then make no difference."""
    with_share = [phase for phase in phases if phase.shares[source]]
    begun = [phase for phase in with_share if phase.owed[source] <= sample - 1] or with_share[:1]
    return begun[-1].shares[source] if begun else 1.0


def _after(last: Phase, start: int, shares: tuple[float, ...]) -> Phase:
    owed = tuple(o + share * (start - last.start) for o, share in zip(last.owed, last.shares, strict=True))
    return Phase(start, shares, owed)


def _schedule(name: str, weight: Weight) -> dict[int, Fraction]:
    schedule: dict[int, Fraction] = {}
    for start, value in (weight if isinstance(weight, Mapping) else {0: weight}).items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
            raise ConfigError(f"The weight of {name!r} must be a number that is not negative, but is {value!r}.")
        # Through text, so that 0.7 and 0.3 give exactly the shares that 7 and 3 give.
        schedule[whole_number(f"A position in the weights of {name!r}", start, 0)] = Fraction(str(value))
    if 0 not in schedule:
        raise ConfigError(f"The weights of {name!r} must start at position 0, but are {weight!r}.")
    return schedule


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

    def covered(self, available: list[int], horizon: int) -> int:
        """The first index whose sample is not among those `available` from its source. A mix stops at `horizon`."""
        if not self._is_mix:
            return available[0] + self.removed
        first = self._known.first
        sources, samples = self.at(np.arange(first, horizon))
        missing = np.flatnonzero(samples >= np.array(available)[sources])
        return first + int(missing[0]) if len(missing) else horizon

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
