"""The ranks of a split sampler of unknown length tell each other how many batches they have."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice, zip_longest
from typing import Any

from samestep.foreign.dealing import Share, uneven_step
from samestep.runtime.exchange import Exchange

_AGREED_YIELDS = 256
_SPARE_YIELDS = 4096


class Negotiation:
    """`samples_in` counts a yield's samples. `take` reads some yields, and tells the other ranks if that fails."""

    def __init__(
        self,
        exchange: Callable[[], Exchange],
        size: int,
        own_length: int | None,
        samples_in: Callable[[Any], int],
        take: Callable[[Iterator[Any], int], list[Any]],
    ) -> None:
        self._exchange, self._size, self._samples_in, self._take = exchange, size, samples_in, take
        self._seen: set[int | None] = set()
        # Gather the lengths here, because len() may later be called on one rank alone.
        self.note_lengths(0, exchange().all_gather(own_length))

    def note_lengths(self, pass_index: int, lengths: Sequence[int | None]) -> None:
        """Remember each rank's `len(sampler)` in the pass that has begun."""
        self._pass_index, self._lengths = pass_index, lengths
        self._seen.update(lengths)

    def length(self, pass_index: int, own_length: int, has_batch_size: bool, drop_last: bool) -> int | None:
        """Each rank's batches in a pass. Before it begins, the latest lengths count, unless they may change."""
        may_change = own_length != self._lengths[self._exchange().rank] or (not has_batch_size and len(self._seen) > 1)
        if None in self._lengths or (may_change and pass_index != self._pass_index):
            return None
        return (min if drop_last else max)(each or 0 for each in self._lengths)

    def shares(self, yields: Iterator[Any], skipped: int, drop_last: bool) -> Iterator[Share]:
        """A pass after its first `skipped` yields. A rank that ends early repeats its first ones."""
        spare: list[Any] = []
        rest = islice(_noting(yields, spare), skipped, None)
        for number in count(skipped, _AGREED_YIELDS):
            mine = self._take(rest, _AGREED_YIELDS)
            reports = self._exchange().all_gather((list(map(self._samples_in, mine)), bool(spare)))
            counts, have_spare = zip(*reports, strict=True)
            if not all(have_spare):
                return
            steps = list(zip(*counts, strict=False) if drop_last else zip_longest(*counts, fillvalue=0))
            for place, step in enumerate(steps):
                indices = mine[place] if place < len(mine) else spare[(number + place) % len(spare)]
                yield indices, uneven_step(step, self._size)
            if len(steps) < _AGREED_YIELDS:
                return


def _noting(yields: Iterator[Any], first: list[Any]) -> Iterator[Any]:
    for indices in yields:
        if len(first) < _SPARE_YIELDS:
            first.append(indices)
        yield indices
