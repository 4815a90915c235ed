"""Who gets which indices of a foreign sampler. Pure arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from samestep.errors import ConfigError, DataError
from samestep.foreign.adapters import SamplerInfo
from samestep.order.steps import MicroStep

type Share = tuple[Any, MicroStep]
"""This rank's indices in one micro-step, and the samples of that micro-step over all ranks."""


@dataclass(frozen=True)
class SizedPass:
    """A pass of a known number of samples, in which all batches but the last are full."""

    info: SamplerInfo
    samples: int
    batch_size: int
    size: int

    @property
    def width(self) -> int:
        """Samples in a full micro-step."""
        return self.batch_size * self.size

    def batches_after(self, done: int) -> int:
        """Each rank's batches after the first `done` samples."""
        left = max(self.samples - done, 0)
        if not self.info.drop_last:
            return -(-left // self.width)
        # A sampler that interleaves the ranks pads them to one length, and that may fill another batch.
        return -(-left // self.size) // self.batch_size if self.info.interleaved else left // self.width

    def follow(self, yields: Iterator[Any], done: int) -> Iterator[Share]:
        """The yields of a sampler that is already split, made equally many on all ranks."""
        width = self.width
        for start in range(done, done + self.batches_after(done) * width, width):
            indices, left = next(yields, ()), self.samples - start
            if left >= width:
                if not len(indices):
                    raise DataError(
                        f"The sampler ended after {start} of its {self.samples} samples. Was it changed during a pass?"
                    )
                yield indices, MicroStep(width)
            else:
                # A rank that is left with nothing must still take part in the step.
                real = tuple(self._real(left, rank) for rank in range(self.size))
                yield indices if len(indices) else [0], MicroStep(left, real)

    def _real(self, left: int, rank: int) -> int:
        if self.info.interleaved:
            return len(range(rank, left, self.size))
        return min(max(left - rank * self.batch_size, 0), self.batch_size)


def deal(
    yields: Iterator[Any], rank: int, size: int, count: Callable[[Any], int], drop_last: bool | None
) -> Iterator[Share]:
    """The ranks take the yields in turn. The last ones are cut up only if the sampler says `drop_last=False`."""
    while len(group := list(islice(yields, size))) == size:
        yield group[rank], MicroStep(sum(map(count, group)))
    if group and not drop_last:
        yield _spread(group, rank, size, sum(map(count, group)), cuts_up=drop_last is False)


def split(yields: Iterator[Any], rank: int, size: int) -> Iterator[Share]:
    """Each yield is cut into equal parts, or nearly equal ones if it is short."""
    for indices in yields:
        if (samples := len(indices)) < size:
            yield _spread([indices], rank, size, samples)
        else:
            part, rest = divmod(samples, size)
            start = rank * part + min(rank, rest)
            yield indices[start : start + part + (rank < rest)], MicroStep(samples)


def uneven_step(counts: Sequence[int], size: int) -> MicroStep:
    """The micro-step in which each rank has so many samples of its own. A rank with none gets padding."""
    real = None if all(counts) else tuple(None if each else 0 for each in counts)
    # A simulated rank has only its own count, and lets it stand for the others'.
    return MicroStep(sum(counts) * size // len(counts), real)


def rank_batch_size(batch_size: int | None, size: int, split_batches: bool) -> int | None:
    """The samples that one rank gets of a full batch."""
    if not (batch_size and split_batches):
        return batch_size
    if batch_size % size:
        raise ConfigError(
            f"split_batches=True cannot cut batches of {batch_size} into {size} equal parts. "
            f"Choose a batch size that is a multiple of {size}."
        )
    return batch_size // size


def holds_indices(item: Any) -> bool:
    """Whether a yield of a sampler is several indices, and not one."""
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _spread(group: list[Any], rank: int, size: int, samples: int, cuts_up: bool = True) -> Share:
    """Fewer yields than ranks: cut them up, and pad only where there are fewer samples than ranks."""
    if cuts_up and all(map(holds_indices, group)):
        cuts = [1] * len(group)
        for _ in range(min(size, samples) - len(group)):
            cuts[max(range(len(group)), key=lambda i: len(group[i]) / cuts[i])] += 1
        group = [
            indices[start:stop]
            for indices, parts in zip(group, cuts, strict=True)
            for start, stop in pairwise(len(indices) * i // parts for i in range(parts + 1))
        ]
    real = tuple(None if r < len(group) else 0 for r in range(size)) if len(group) < size else None
    return group[rank % len(group)], MicroStep(samples, real)
