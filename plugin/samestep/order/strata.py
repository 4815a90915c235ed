"""Lanes as strata: the files lie on a line, and each lane reads one stretch of it, at a pace that follows its bytes."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samestep.order.arrays import Ints, offsets_of
from samestep.order.keys import key, permutation

LEAST_BYTES = 2048
"""Nothing is cut into smaller parts than this."""


class Amount(NamedTuple):
    """Rows, the bytes of their values, and the pieces that must be read to get them."""

    rows: float
    size: float
    pieces: float


def parts_for_lanes(sizes: Ints, lanes: int) -> dict[int, int]:
    """The places of the extents that are too large for one lane, each with the number of parts to cut it into."""
    share = max(-(-int(sizes.sum()) // lanes), LEAST_BYTES)
    parts = (sizes + share // 2) // share
    return {place: int(parts[place]) for place in np.flatnonzero(parts > 1).tolist()}


def even_cuts(start: int, stop: int, parts: int, borders: Sequence[int]) -> list[int]:
    """The `borders` that come closest to cutting a range into equal parts."""
    cuts = set()
    for part in range(1, parts):
        ideal = start + (stop - start) * part // parts
        after = bisect_left(borders, ideal)
        near = [border for border in borders[max(after - 1, 0) : after + 1] if start < border < stop]
        cuts.update(sorted(near, key=lambda border: abs(border - ideal))[:1])
    return sorted(cuts)


def lane_borders(sizes: Ints, lanes: int) -> list[int]:
    """Where each lane's stretch of the line begins, and where the last one ends. No stretch is empty."""
    if len(sizes) <= lanes:
        return list(range(len(sizes) + 1))
    # An extent that is larger than a share takes one lane, and the others divide the lanes that are left.
    rest, giants = int(sizes.sum()), 0
    for size in np.sort(sizes)[:-lanes:-1].tolist():
        if size * (lanes - giants) > rest:
            rest, giants = rest - size, giants + 1
    share = -(-rest // (lanes - giants))
    offsets = offsets_of(np.minimum(sizes, share))
    of_extent = (offsets[:-1] + offsets[1:]) // (2 * share)
    return [0, *(np.flatnonzero(np.diff(of_extent)) + 1).tolist(), len(sizes)]


def phases(lanes: int, seed: int) -> list[float]:
    """How far into its first file each lane begins. They are spread evenly, because files are often sorted alike."""
    shift = key(seed, "shift") / 2**64
    return [(place + shift) / lanes for place in permutation(lanes, seed).tolist()]


def round_share(left: Sequence[Amount], most: Amount) -> float:
    """The share of what is left that one round can take from every lane. Infinite if all of it fits."""
    totals = map(math.fsum, zip(*left, strict=True))
    share = min((limit / total for limit, total in zip(most, totals, strict=True) if total), default=math.inf)
    return share if share < 1 else math.inf
