"""The order within one round: its rows are shuffled and packed, and then the packed samples are shuffled."""

from typing import NamedTuple

import numpy as np

from samestep.order.arrays import Ints
from samestep.order.keys import key, permutation
from samestep.order.packing import Pack, Segments, plan


class Documents(NamedTuple):
    """What a round has to place: `lengths[i]` tokens of row `rows[i]` from `offsets[i]` on."""

    rows: Ints
    offsets: Ints
    lengths: Ints

    @classmethod
    def whole(cls, lengths: Ints) -> "Documents":
        return cls(np.arange(len(lengths)), np.zeros_like(lengths), lengths)


def plan_round(
    documents: Documents, pack: Pack | None, first_cell: int, seed: int | None, *, shuffle_samples: bool
) -> tuple[Segments, int]:
    """The round's segments and the cell after them. No seed means no shuffling."""
    count = len(documents.rows)
    order = np.arange(count) if seed is None else permutation(count, seed)
    segments, end_cell = plan(pack, documents.lengths[order], first_cell)
    chosen = order[segments.rows]
    segments = segments._replace(rows=documents.rows[chosen], offsets=documents.offsets[chosen] + segments.offsets)
    if pack and shuffle_samples and seed is not None:
        segments = _shuffled(segments, -(-first_cell // pack.seq_length), end_cell // pack.seq_length, pack, seed)
    return segments, end_cell


def _shuffled(segments: Segments, first: int, stop: int, pack: Pack, seed: int) -> Segments:
    """Otherwise one long document would fill a whole step. Samples that two rounds share stay where they are."""
    samples = segments.cells // pack.seq_length
    inside = slice(*samples.searchsorted((first, max(stop, first))))
    moves = permutation(max(stop - first, 0), key(seed, "samples"))[samples[inside] - first] + first - samples[inside]
    cells = segments.cells.copy()
    cells[inside] += moves * pack.seq_length
    order = np.argsort(cells)
    return Segments(*(values[order] for values in segments._replace(cells=cells)))
