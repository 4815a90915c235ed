"""The order of indexed data that has grown, or has got another seed, in the middle of a pass."""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.order.arrays import Ints
from samestep.order.keys import key, permute


class Leg(NamedTuple):
    """From this place of a pass on, the data has so many rows. What is left is shuffled anew, if there is a seed."""

    place: int
    rows: int
    seed: int | None


def rows_in_pass(places: Ints, legs: Sequence[Leg], pass_index: int) -> Ints:
    """The rows at these places of a pass. The first leg begins at place 0."""
    rows = places.copy()
    for number, (place, count, seed) in reversed(list(enumerate(legs))):
        # Each leg moves the places of the leg before it, and the rows that it adds lie past those.
        inside = (rows >= place) & (rows < count)
        if seed is not None:
            parts = ("rest", pass_index, number) if number else ("rows", pass_index)
            rows[inside] = place + permute(rows[inside] - place, count - place, key(seed, *parts))
    return rows
