"""A mix as people write it, and the phases of shares that follow from it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, NamedTuple

from samestep.checks import suggest, whole_number
from samestep.errors import ConfigError
from samestep.order.mixing import Phase, phase_after

SIZE: Literal["size"] = "size"
type Weight = float | Literal["size"] | Mapping[Any, float | Literal["size"]]
type _Value = Fraction | Literal["size"]

_TOKENS = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?([kKMBT]?) tokens")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Point(NamedTuple):
    """A point of a schedule."""

    amount: int
    in_tokens: bool = False


class TokenScale(NamedTuple):
    """The order has `tokens` before the index `start`, and from there on `per_sample` in each sample."""

    per_sample: int | None
    start: int = 0
    tokens: int = 0
    earlier: Sequence[tuple[int, int]] = ()
    """The same two numbers for each earlier index at which the samples' length may have changed."""

    def index_of(self, point: Point) -> int:
        if not point.in_tokens:
            return point.amount
        if self.per_sample is None:
            raise ConfigError(
                'A schedule point in tokens needs "pack", which gives all samples the same length. Add it, or give '
                "the point as a position in samples."
            )
        for (start, before), (stop, after) in pairwise([(0, 0), *self.earlier, (self.start, self.tokens)]):
            if before < point.amount <= after:
                return start + math.ceil(Fraction(point.amount - before, after - before) * (stop - start))
        return self.start + math.ceil(Fraction(point.amount - self.tokens, self.per_sample))


@dataclass(frozen=True)
class Mix:
    """What `mix` returns. The sources are sorted by name."""

    sources: dict[str, Any]
    schedules: list[dict[Point, _Value]]
    temperature: float
    max_passes: list[int | None]

    def phases(self, scale: TokenScale, sizes: Mapping[str, float]) -> list[Phase]:
        """`sizes` holds the samples in a pass of each source that is `measured`. One that is missing counts as 1."""
        phases: list[Phase] = []
        for start, values in self._weights(scale):
            shares = self._shares(values, sizes)
            if not phases:
                phases.append(Phase(0, shares, (0.0,) * len(shares)))
            elif shares != phases[-1].shares:
                phases.append(phase_after(phases[-1], start, shares))
        return phases

    def measured(self, scale: TokenScale) -> list[str]:
        """The sources whose sizes decide a share from the scale's start on."""
        weights = self._weights(scale)
        first = sum(start <= scale.start for start, _ in weights) - 1
        by_size = [values for _, values in weights[first:] if SIZE in values]
        return [name for source, name in enumerate(self.sources) if any(values[source] for values in by_size)]

    def _weights(self, scale: TokenScale) -> list[tuple[int, list[_Value]]]:
        schedules = [{scale.index_of(point): each[point] for point in sorted(each)} for each in self.schedules]
        found, values = [], [schedule[0] for schedule in schedules]
        for start in sorted({start for schedule in schedules for start in schedule}):
            values = [schedule.get(start, value) for schedule, value in zip(schedules, values, strict=True)]
            if not any(values):
                raise ConfigError(f"All weights of the mix are 0 from position {start} on. One must be positive.")
            found.append((start, values))
        return found

    def _shares(self, values: list[_Value], sizes: Mapping[str, float]) -> tuple[float, ...]:
        own = [sizes.get(name, 1) if value else 0 for name, value in zip(self.sources, values, strict=True)]
        # Rounded, because the last digits of a power differ between machines.
        tempered = [Fraction(f"{(size / (max(own) or 1)) ** (1 / self.temperature):.6g}") for size in own]
        whole = sum(tempered) or 1
        weights = [size / whole if value == SIZE else value for size, value in zip(tempered, values, strict=True)]
        return tuple(float(weight / sum(weights)) for weight in weights)


def mix(
    sources: Mapping[str, tuple[Any, Weight]], *, temperature: float = 1, max_passes: Mapping[str, int] | None = None
) -> Mix:
    """Data for a `Loader` that draws from each named source by its weight. Weights need not add up to 1.

    A weight is a number, "size", or a schedule `{point: weight}` that starts at 0. A point is a position, or a text
    such as "2.5B tokens". "size" is the source's share of all the data, and a `temperature` above 1 evens those shares
    out. A source that has made its `max_passes` leaves its share to the others.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise ConfigError('mix() needs a dict such as {"web": (web, 0.7), "code": (code, 0.3)}.')
    for name, entry in sources.items():
        if not (isinstance(name, str) and isinstance(entry, tuple) and len(entry) == 2):
            raise ConfigError(f"The entry {name!r} of the mix must be a name with a pair (data, weight).")
    names = sorted(sources)
    schedules = [_schedule(name, sources[name][1]) for name in names]
    if not (_is_number(temperature) and temperature > 0):
        raise ConfigError(f"The temperature must be a number above 0, but is {temperature!r}.")
    if temperature != 1 and not any(SIZE in schedule.values() for schedule in schedules):
        raise ConfigError('The temperature has no effect, since no source has the weight "size". Remove it.')
    made = Mix({name: sources[name][0] for name in names}, schedules, float(temperature), _caps(max_passes, names))
    if not any(point.in_tokens for schedule in schedules for point in schedule):
        made.phases(TokenScale(None), {})  # It refuses weights that are all 0.
    return made


def _caps(max_passes: Mapping[str, int] | None, names: list[str]) -> list[int | None]:
    if not isinstance(given := max_passes or {}, Mapping):
        raise ConfigError(f"max_passes must name its sources, as in {{{names[0]!r}: 4}}.")
    for name in given:
        if name not in names:
            raise ConfigError(f"max_passes names {name!r}, which is no source. {suggest(str(name), names)}")
    if given and len(names) == 1:
        raise ConfigError("max_passes needs other sources to take over. For one alone, limit the epochs or the steps.")
    return [whole_number(f"The max_passes of {name!r}", given[name]) if name in given else None for name in names]


def _schedule(name: str, weight: Weight) -> dict[Point, _Value]:
    schedule: dict[Point, _Value] = {}
    for start, value in (weight if isinstance(weight, Mapping) else {0: weight}).items():
        if not ((isinstance(value, str) and value == SIZE) or _is_number(value)):
            raise ConfigError(
                f'The weight of {name!r} must be a number that is not negative, or "size", but is {value!r}.'
            )
        if (point := _point(name, start)) in schedule:
            raise ConfigError(f"The weights of {name!r} have the point {start!r} twice. Remove one.")
        # Through text, so that 0.7 and 0.3 give exactly the shares that 7 and 3 give.
        schedule[point] = SIZE if value == SIZE else Fraction(str(value))
    if Point(0) not in schedule:
        raise ConfigError(f"The weights of {name!r} must start at position 0, but are {weight!r}.")
    return schedule


def _point(name: str, written: Any) -> Point:
    if not isinstance(written, str):
        return Point(whole_number(f"A position in the weights of {name!r}", written, 0))
    if not (match := _TOKENS.fullmatch(written)):
        raise ConfigError(
            f"The weights of {name!r} have the point {written!r}. Write a position such as 1000000, or tokens as in "
            '"2.5B tokens", with K, M, B or T.'
        )
    tokens = math.ceil(Fraction(match[1]) * _UNITS[match[2].upper()])
    return Point(tokens, in_tokens=tokens > 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
