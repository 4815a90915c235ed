"""Ranges of the order that are left out. A position counts trained samples; an index counts skipped ones too."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from samestep.checks import whole_number
from samestep.errors import ConfigError
from samestep.order.arrays import Ints


class Skips:
    """Translates between positions and indices of the order."""

    def __init__(self, ranges: Iterable[Sequence[int]]) -> None:
        if not isinstance(ranges, Iterable):
            raise ConfigError(f"skip must be a list of [start, stop] pairs, but is {ranges!r}.")
        self._ranges: list[list[int]] = []
        for start, stop in sorted(map(_checked, ranges)):
            if self._ranges and start <= self._ranges[-1][1]:
                self._ranges[-1][1] = max(self._ranges[-1][1], stop)
            else:
                self._ranges.append([start, stop])
        self._skipped = [0, *accumulate(stop - start for start, stop in self._ranges)]
        self._positions = [start - skipped for (start, _), skipped in zip(self._ranges, self._skipped, strict=False)]

    def index(self, position: int) -> int:
        """The index of the sample at a position."""
        return position + self._skipped[bisect_right(self._positions, position)]

    def reached(self, position: int) -> int:
        """The index after the last sample before a position. It does not depend on ranges that are still ahead."""
        return self.index(position - 1) + 1

    def indices(self, positions: Ints) -> Ints:
        if not self._ranges:
            return positions
        skipped: Ints = np.take(self._skipped, np.searchsorted(self._positions, positions, side="right"))
        return positions + skipped

    def position(self, index: int) -> int:
        """How many samples before an index are trained on."""
        return index - sum(min(stop, index) - start for start, stop in self._ranges if start < index)

    def kept(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of indices that the positions from `start` to `stop` hold."""
        borders = [start, *(position for position in self._positions if start < position < stop), stop]
        return [(self.index(a), self.index(b - 1) + 1) for a, b in pairwise(borders) if a < b]

    def behind(self, position: int) -> list[list[int]]:
        """The ranges that decided which samples came before a position."""
        return [list(each) for each, at in zip(self._ranges, self._positions, strict=True) if at < position]


def _checked(pair: Sequence[int]) -> tuple[int, int]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ConfigError(f"skip must be a list of [start, stop] pairs, but holds {pair!r}.")
    start = whole_number("The start of a skip range", pair[0], 0)
    return start, whole_number(f"The stop of the skip range {list(pair)}", pair[1], start + 1)
