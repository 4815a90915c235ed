"""Arithmetic on arrays of whole numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.int64]


def offsets_of(lengths: Any) -> Ints:
    """Where each of these lengths starts when they lie one after another, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    shifts: Ints = (starts - offsets[:-1]).repeat(lengths)
    return shifts + np.arange(len(shifts))
