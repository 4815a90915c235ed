"""How the ranks of one data-parallel group talk to each other."""

import pickle
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from samestep.errors import SamestepError, TopologyError
from samestep.keys import key
from samestep.wire import dumps

_BUSY, _FAILED = -1, -2


class Exchange(ABC):
    """Collectives on Python objects. Every rank must make the same calls in the same order."""

    rank = 0
    size = 1

    @abstractmethod
    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value. If a rank passes a `SamestepError`, all ranks raise it."""

    @abstractmethod
    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[r]` to rank r, and return what each rank sent here. None costs nothing to send."""

    def still_working(self) -> None:  # noqa: B027
        """Call this now and then during long work before an `all_gather`, so that the others do not time out."""


class LocalExchange(Exchange):
    """The exchange of a rank that is alone."""

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, SamestepError):
            raise value
        return [value]

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        return list(values)


class GlooExchange(Exchange):
    """A private gloo group. It is not made by `new_group`, which ranks that hold no loader would have to join."""

    _opened: ClassVar[Counter[tuple[int, ...]]] = Counter()

    def __init__(self, members: tuple[int, ...], rank: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, len(members), timeout
        self._opened[members] += 1
        name = f"samestep/{key(*members):x}/{self._opened[members]}"  # A store's keys are too short to list members.
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
        with self._explained():
            self._group: Any = dist.ProcessGroupGloo(store, rank, self.size, timedelta(seconds=timeout))
        self._last_heard = time.monotonic()

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, SamestepError):
            self._roll_call(_FAILED, value)
        payload = dumps(value)
        while _BUSY in (lengths := self._roll_call(len(payload))):
            pass
        return self._gather(payload, lengths)

    def still_working(self) -> None:
        if time.monotonic() - self._last_heard > min(1.0, self._timeout / 4):
            self._roll_call(_BUSY)

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        # Large buffers (Arrow's, NumPy's) travel beside the pickle, straight from and into their own memory.
        parts = [[] if r == self.rank or value is None else _split(value) for r, value in enumerate(values)]
        heads = [pickle.dumps([len(part) for part in each]) if each else b"" for each in parts]
        lengths = torch.empty(self.size, dtype=torch.int64)
        with self._explained():
            self._group.alltoall_base(lengths, torch.tensor([len(head) for head in heads]), [], []).wait()
            sizes = self._swap([[head] if head else [] for head in heads], [[n] if n else [] for n in lengths.tolist()])
            received = self._swap(parts, [pickle.loads(each[0]) if each else [] for each in sizes])
        results = [pickle.loads(each[0], buffers=each[1:]) if each else None for each in received]
        results[self.rank] = values[self.rank]
        return results

    def _swap(self, outgoing: Sequence[Sequence[Any]], incoming: list[list[int]]) -> list[list[Any]]:
        received = [[torch.empty(size, dtype=torch.uint8) for size in sizes] for sizes in incoming]
        pending = [
            move([tensor], peer, tag)
            for move, tensors in ((self._group.recv, received), (self._group.send, [map(_view, o) for o in outgoing]))
            for peer, each in enumerate(tensors)
            for tag, tensor in enumerate(each)
        ]
        for work in pending:
            work.wait()
        return [[tensor.numpy() for tensor in tensors] for tensors in received]

    def _roll_call(self, status: int, error: SamestepError | None = None) -> list[int]:
        """Every rank's status: busy, failed, or the length of what it has to share."""
        statuses: list[int] = self._gather_tensor(torch.tensor([status])).flatten().tolist()
        if _FAILED in statuses:
            payload = pickle.dumps(error)
            lengths = self._gather_tensor(torch.tensor([len(payload)])).flatten().tolist()
            first = statuses.index(_FAILED)
            errors = self._gather(payload, lengths)
            raise error if error and first == self.rank else errors[first]
        return statuses

    def _gather(self, payload: bytes, lengths: list[int]) -> list[Any]:
        padded = self._gather_tensor(_view(payload.ljust(max(lengths)))).numpy()
        return [pickle.loads(row) for row in padded]

    def _gather_tensor(self, mine: torch.Tensor) -> torch.Tensor:
        everyone = mine.new_empty(self.size, len(mine))
        with self._explained():
            self._group.allgather([list(everyone)], [mine]).wait()
        self._last_heard = time.monotonic()
        return everyone

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise TopologyError(
                f"Data-parallel rank {self.rank} of {self.size} lost the other ranks: one has died or left, or did "
                f"not answer within the timeout of {self._timeout:g} s. Every rank must iterate the loader, for the "
                "same number of batches. Look for an earlier error on another rank; if a rank is only late, raise "
                f"`timeout`. Cause: {error}"
            ) from error


def _split(value: Any) -> list[Any]:
    """A pickle, followed by the large buffers that it refers to."""
    large: list[Any] = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < 1 << 16:
            return small
        large.append(buffer.raw())
        return False

    return [dumps(value, inline), *large]


def _view(buffer: Any) -> torch.Tensor:
    """Bytes as a tensor. torch warns about read-only memory, so that is copied."""
    return torch.frombuffer(bytearray(buffer) if memoryview(buffer).readonly else buffer, dtype=torch.uint8)
