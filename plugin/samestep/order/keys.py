"""Keys and keyed permutations. They decide the order, so they use nothing that a Python or NumPy release may change."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from samestep.order.arrays import Ints

_FEISTEL_ROUNDS = 6
_SORTED_UP_TO = 1 << 12


def key(*parts: int | str) -> int:
    """A 64-bit key that depends on all the parts."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def permutation(count: int, seed: int) -> Ints:
    """A whole permutation of `range(count)`."""
    # _scramble is one-to-one, so there are no ties and any sorting algorithm gives this result.
    return np.argsort(_scramble(np.arange(count, dtype=np.uint64) + np.uint64(seed)))


def permute(places: Ints, count: int, seed: int) -> Ints:
    """The values at `places` of a permutation of `range(count)`, in memory that does not grow with `count`."""
    if count <= _SORTED_UP_TO:
        return permutation(count, seed)[places]
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(key(seed, number)) for number in range(_FEISTEL_ROUNDS)]
    values, outside = places.astype(np.uint64), np.arange(len(places))
    # A Feistel network permutes a power of four; applying it until the value is in range permutes `range(count)`.
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def indexed_order(indices: Ints, count: int, seed: int | None) -> Ints:
    """The rows at these indices of the endless order over `count` rows. No seed means no shuffling."""
    passes, rows = np.divmod(indices, count)
    if seed is not None:
        for pass_index in np.unique(passes).tolist():
            inside = passes == pass_index
            rows[inside] = permute(rows[inside], count, key(seed, "rows", pass_index))
    return rows


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 output function."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
