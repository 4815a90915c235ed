"""How the ranks of one data-parallel group talk to each other."""

import ctypes
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from samestep.batching.wire import dumps, split
from samestep.errors import SamestepError, TopologyError
from samestep.order.keys import key

_BUSY, _FAILED, _READY = b"b", b"f", b"r"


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

    def __init__(self, members: tuple[int, ...], rank: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, len(members), timeout
        c10d: Any = dist.distributed_c10d
        # A store's keys are too short to list the members.
        store = c10d.PrefixStore(f"samestep/{key(*members):x}", c10d._get_default_store())
        with self._explained():
            store = c10d.PrefixStore(f"{self._meet(store)}/gloo", store)
            self._group = c10d.ProcessGroupGloo(store, rank, self.size, timedelta(seconds=timeout))
        self._last_heard = time.monotonic()

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, SamestepError):
            self._roll_call(_FAILED + dumps(value), value)
        message = _READY + dumps(value)
        while _BUSY in (messages := self._roll_call(message)):
            pass
        return [pickle.loads(each[1:]) for each in messages]

    def still_working(self) -> None:
        if time.monotonic() - self._last_heard > min(1.0, self._timeout / 4):
            self._roll_call(_BUSY)

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        # Large buffers (Arrow's, NumPy's) travel beside the pickle, straight from and into their own memory.
        parts = [[] if r == self.rank or value is None else split(value) for r, value in enumerate(values)]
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
        # Arrow's pool hands out the same memory round after round, where torch would fault in new pages.
        received = [[_view(pa.allocate_buffer(size)) for size in sizes] for sizes in incoming]
        pending = [
            move([tensor], peer, tag)
            for move, tensors in ((self._group.recv, received), (self._group.send, [map(_view, o) for o in outgoing]))
            for peer, each in enumerate(tensors)
            for tag, tensor in enumerate(each)
        ]
        for work in pending:
            work.wait()
        return [[tensor.numpy() for tensor in tensors] for tensors in received]

    def _meet(self, store: Any) -> int:
        """A number that the ranks agree on and that no earlier group had, since torchrun's store outlives a restart."""

        if self.rank == 0:
            number = store.add("meetings", 1)
            store.wait([f"{number}/here/{other}" for other in range(1, self.size)], timedelta(seconds=self._timeout))
            store.set(f"{number}/open", "1")
            return int(number)
        deadline, is_new = time.monotonic() + self._timeout, {}
        while time.monotonic() < deadline:
            number = store.add("meetings", 0)
            if number not in is_new:
                is_new[number] = store.add(f"{number}/here/{self.rank}", 1) == 1
            if is_new[number] and store.check([f"{number}/open"]):
                return int(number)
            time.sleep(0.005 + self.size / 10_000)
        raise RuntimeError("Not all ranks have arrived.")

    def _roll_call(self, message: bytes, own_error: SamestepError | None = None) -> list[bytes]:
        """Every rank's message. What a rank knows doubles with each hop, where gloo's all-gather takes one per rank."""
        known = [message]
        with self._explained():
            while (distance := len(known)) < self.size:
                outgoing = _view(pickle.dumps(known[: self.size - distance]))
                length = self._pass_on(torch.tensor([len(outgoing)]), torch.empty(1, dtype=torch.int64), distance)
                known += pickle.loads(self._pass_on(outgoing, outgoing.new_empty(int(length)), distance).numpy().data)
        self._last_heard = time.monotonic()
        messages = known[-self.rank :] + known[: -self.rank]
        for rank, each in enumerate(messages):
            if each.startswith(_FAILED):
                raise own_error if own_error and rank == self.rank else pickle.loads(each[1:])
        return messages

    def _pass_on(self, outgoing: torch.Tensor, incoming: torch.Tensor, distance: int) -> torch.Tensor:
        receiving = self._group.recv([incoming], (self.rank + distance) % self.size, 0)
        self._group.send([outgoing], (self.rank - distance) % self.size, 0).wait()
        receiving.wait()
        return incoming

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


def _view(buffer: Any) -> torch.Tensor:
    """Bytes as a tensor, without a copy."""
    # torch warns about read-only memory, which is only ever sent. So it is shown the address alone.
    owner = np.frombuffer(buffer, np.uint8)
    memory: Any = (ctypes.c_char * len(owner)).from_address(owner.ctypes.data)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=torch.uint8)
