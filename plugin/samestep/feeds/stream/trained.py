"""Which rows of an extent were trained on before a revision, and which tokens are left of them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from samestep.errors import StateError
from samestep.state.packed import packed_ints, unpacked_ints
from samestep.state.rounds import Trained


class Rest(NamedTuple):
    """What is left of a row that had `length` tokens. A row of any other length comes whole, if anything is left."""

    length: int
    ranges: list[tuple[int, int]]


def trained_of(before: int, later: dict[int, Rest]) -> Trained:
    rows = [(row, length, *each) for row, (length, ranges) in sorted(later.items()) for each in ranges or [(0, 0)]]
    return Trained(before, packed_ints(np.array(rows, np.int64).T.ravel()))


@lru_cache(1024)
def later_rows(trained: Trained) -> dict[int, Rest]:
    values = unpacked_ints(trained.later)
    if len(values) % 4:
        raise StateError("The state is damaged: a list of trained rows is cut off. Use another checkpoint.")
    later: dict[int, Rest] = {}
    for row, length, start, stop in values.reshape(4, -1).T.tolist():
        later.setdefault(row, Rest(length, [])).ranges.extend([(start, stop)] if 0 <= start < stop <= length else [])
    return later


def untouched_from(trained: Trained) -> int:
    """The row from which on nothing was trained on."""
    return max(trained.before, max(later_rows(trained), default=-1) + 1)
