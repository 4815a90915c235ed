"""The contract that every sampler adapter must keep, as a check for its author's tests."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, permutations
from math import lcm
from typing import Any

from torch.utils.data import DataLoader, Dataset

from samestep.errors import StateError
from samestep.foreign import describe, prepare
from samestep.loader.base import BaseLoader
from samestep.order.keys import key
from samestep.runtime.seeding import borrowing_call, seed_generators
from samestep.runtime.topology import Topology

_EPOCHS = 2


def check_sampler(make: Callable[[int, int], Any], sizes: Iterable[int] = (1, 2, 3)) -> None:
    """Raise `AssertionError` unless what samestep is told about a batch sampler agrees with what it yields.

    `make(rank, size)` builds a fresh sampler of a few dozen indices for one rank; wrap a sampler of single indices
    in torch's `BatchSampler`. For each rank count, this checks the batch size, that the ranks get the sampler's own
    batches and split them once, `len()`, and a resume at every batch of two epochs. If the adapter calls the order
    portable, the rank counts are compared too. It needs no process group.
    """
    borrowing_call(_check_sizes, make, sizes)


def _check_sizes(make: Callable[[int, int], Any], sizes: Iterable[int]) -> None:
    runs = {size: [_check_rank(make, rank, size) for rank in range(size)] for size in sizes}
    for size, ranks in runs.items():
        _check_split(make, size, ranks)
    pairs = [(size, other) for size, other in permutations(runs, 2) if describe(make(0, size)).portable]
    compared = sum(_check_portable(make, size, other) for size, other in pairs)
    _expect(
        compared > 0 or not pairs,
        "the order is said to be portable, but no state from within an epoch resumes on another rank count. Check "
        "that `settings` does not depend on the rank count, and that an epoch has several places to start at",
    )


class _Indices(Dataset[Any]):
    def __getitem__(self, index: Any) -> Any:
        return index


def _loader(make: Callable[[int, int], Any], rank: int, size: int) -> BaseLoader:
    dataloader = DataLoader(_Indices(), batch_sampler=make(rank, size), collate_fn=list)
    return prepare(dataloader, topology=Topology.simulated(rank, size))


def _own_batches(make: Callable[[int, int], Any], rank: int, size: int) -> list[list[Any]]:
    sampler = make(rank, size)
    seed_generators(key(0, "sampler", 0))
    return [list(batch) for batch in sampler if len(batch)]


def _check_rank(make: Callable[[int, int], Any], rank: int, size: int) -> list[list[Any]]:
    """Check `len()` and resuming. The result is the first epoch."""
    where = f"on rank {rank} of {size}"
    loader = _loader(make, rank, size)
    epochs: list[list[Any]] = []
    states = [loader.state_dict()]
    for _ in range(_EPOCHS):
        length = _length(loader)
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
        _expect(length in (None, len(epochs[-1])), f"len() is {length} {where}, but {len(epochs[-1])} batches came")
    batches = [batch for epoch in epochs for batch in epoch]
    for done, state in enumerate(states):
        resumed = _loader(make, rank, size)
        resumed.load_state_dict(state)
        resumed.change_settings(repeat=True)
        rest = list(islice(resumed, len(batches) - done))
        _expect(rest == batches[done:], f"after {done} batches {where}, a resume gives {rest}, not {batches[done:]}")
    return epochs[0]


def _check_split(make: Callable[[int, int], Any], size: int, ranks: Sequence[list[list[Any]]]) -> None:
    info = describe(make(0, size))
    own = [_own_batches(make, rank, size) for rank in range(size)]
    if info.batch_size:
        largest = max(len(batch) for batches in own for batch in batches)
        _expect(largest == info.batch_size, f"the batch size is said to be {info.batch_size}, but is {largest}")
    is_split = any(batches != own[0] for batches in own)
    _expect(
        info.sharded_over == (size if is_split else 1),
        f"sharded_over is {info.sharded_over}, but the {size} ranks yield {'other' if is_split else 'equal'} batches",
    )
    shares = own if is_split else [own[0][rank::size] for rank in range(size)]
    steps = min(map(len, shares))
    if info.samples is not None and info.batch_size:
        _expect(len(set(map(len, ranks))) == 1, f"the {size} ranks get {list(map(len, ranks))} batches")
        yielded = sum(len(batch) for batches in (own if is_split else own[:1]) for batch in batches)
        _expect(info.drop_last or info.samples - info.consumed <= yielded, f"only {yielded} samples are yielded")
    for rank, (got, share) in enumerate(zip(ranks, shares, strict=True)):
        _expect(got[:steps] == share[:steps], f"rank {rank} of {size} gets {got}, but the sampler yields {share}")


def _check_portable(make: Callable[[int, int], Any], size: int, other: int) -> int:
    """From each state that is accepted on `other` ranks, the next samples are those of the unbroken run.

    Returns how many states from within the epoch were compared.
    """
    loaders = [_loader(make, rank, size) for rank in range(size)]
    states, steps, compared = [loaders[0].state_dict()], [], 0
    for batches in zip(*loaders, strict=False):
        steps.append([index for batch in batches for index in batch])
        states.append(loaders[0].state_dict())
    for done, state in enumerate(states):
        resumed = [_loader(make, rank, other) for rank in range(other)]
        # The fewest samples that are whole micro-steps in both runs. The epoch's last micro-step may be padded.
        width = resumed[0].total_batch_size
        count = lcm(loaders[0].total_batch_size, width)
        expected = [index for step in steps[done:-1] for index in step][:count]
        if len(expected) < count:
            break
        try:
            for loader in resumed:
                loader.load_state_dict(state)
        except StateError:
            continue  # A sampler may be able to start only at some places.
        got = [index for loader in resumed for batch in islice(loader, count // width) for index in batch]
        _expect(
            sorted(got) == sorted(expected),
            f"the order is said to be portable, but {other} ranks go on with {got} where {size} had {expected}",
        )
        compared += done > 0
    return compared


def _length(loader: BaseLoader) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(f"The sampler breaks the adapter contract: {problem}.")
