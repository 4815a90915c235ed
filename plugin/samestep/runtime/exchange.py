"""How the ranks of one data-parallel group talk to each other."""

import atexit
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from samestep.errors import SamestepError, TopologyError
from samestep.rows.wire import dumps, split
from samestep.runtime.meeting import Connection, Meeting

_BUSY, _FAILED, _READY = b"b", b"f", b"r"
_UNUSED_TAG = 2**30

_spares: dict[object, list[Connection]] = {}
"""Groups that an exchange has finished with. Connecting costs a socket for each pair of ranks, so they are reused."""
atexit.register(_spares.clear)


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

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any rank."""
        return any(self.all_gather(flag))

    def still_working(self) -> None:  # noqa: B027
        """Call this now and then during long work before an `all_gather`, so that the others do not time out."""

    def close(self) -> None:  # noqa: B027
        """End the connections, so that ranks that wait for this one raise at once. The next call connects again."""

    def release(self) -> None:  # noqa: B027
        """Leave the connections to a later exchange. Call this only when no rank is going to wait for this one."""


class LocalExchange(Exchange):
    """The exchange of a rank that is alone."""

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, SamestepError):
            raise value
        return [value]

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        return list(values)


class GlooExchange(Exchange):
    """A private gloo group, which is made at the first call. Only ranks with the same `channel` find each other."""

    def __init__(self, members: tuple[int, ...], rank: int, timeout: float, channel: str) -> None:
        self.rank, self.size = rank, len(members)
        self._members, self._timeout, self._channel = members, timeout, channel
        self._meeting: Meeting | None = None
        self._connection: Connection | None = None
        self._kind = members, rank, timeout, bool(channel)
        self._last_heard = time.monotonic()

    def all_gather(self, value: Any) -> list[Any]:
        if isinstance(value, SamestepError):
            self._gather_bytes(_FAILED + dumps(value), value)
        try:
            message = _READY + dumps(value)
        except SamestepError as error:
            return self.all_gather(error)
        while _BUSY in (messages := self._gather_bytes(message)):
            pass
        return [pickle.loads(each[1:]) for each in messages]

    def any(self, flag: bool) -> bool:
        # This runs for every batch, so each hop is one message of a fixed size, where `all_gather` needs two.
        with self._connected() as group:
            for hop in range((self.size - 1).bit_length()):
                flag |= bool(self._pass_on(group, _numbers([flag]), _numbers([0]), 2**hop))
        return flag

    def still_working(self) -> None:
        if time.monotonic() - self._last_heard > min(1.0, self._timeout / 4):
            self._gather_bytes(_BUSY)

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        failure = None
        try:
            # Large buffers (Arrow's, NumPy's) travel beside the pickle, straight from and into their own memory.
            parts = [[] if r == self.rank or value is None else split(value) for r, value in enumerate(values)]
        except SamestepError as error:
            parts, failure = [[]] * self.size, error
        heads = [pickle.dumps([len(part) for part in each]) if each else b"" for each in parts]
        lengths = _numbers([0] * self.size)
        with self._connected() as group:
            group.alltoall_base(lengths, _numbers([-1 if failure else len(head) for head in heads]), [], []).wait()
        if -1 in lengths.tolist():
            self.all_gather(failure)
        sizes = self._swap([[head] if head else [] for head in heads], [[n] if n else [] for n in lengths.tolist()])
        received = self._swap(parts, [pickle.loads(each[0]) if each else [] for each in sizes])
        results = [pickle.loads(each[0], buffers=each[1:]) if each else None for each in received]
        results[self.rank] = values[self.rank]
        return results

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if self._meeting is not None:
            self._meeting.call_off()
        for peer in range(self.size if connection else 0):
            # gloo ignores shutdown() and abort(). It does close all of a group's connections when a wait times out.
            with suppress(RuntimeError):
                if connection and peer != self.rank:
                    connection.group.recv([_numbers([0])], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            _spares.setdefault(self._kind, []).append(connection)

    def _swap(self, outgoing: Sequence[Sequence[Any]], incoming: list[list[int]]) -> list[list[Any]]:
        with self._connected() as group:
            # Arrow's pool reuses its memory from round to round, which is faster than the fresh pages of torch.
            received = [[_view(pa.allocate_buffer(size)) for size in sizes] for sizes in incoming]
            pending = [
                move([tensor], peer, tag)
                for move, tensors in ((group.recv, received), (group.send, [map(_view, o) for o in outgoing]))
                for peer, each in enumerate(tensors)
                for tag, tensor in enumerate(each)
            ]
            for work in pending:
                work.wait()
        return [[tensor.numpy() for tensor in tensors] for tensors in received]

    def _gather_bytes(self, message: bytes, own_error: SamestepError | None = None) -> list[bytes]:
        """Every rank's message. It takes log2(size) hops, where gloo's own all-gather takes one hop per rank."""
        known = [message]
        with self._connected() as group:
            while (distance := len(known)) < self.size:
                outgoing = _view(pickle.dumps(known[: self.size - distance]))
                length = self._pass_on(group, _numbers([len(outgoing)]), _numbers([0]), distance)
                incoming = self._pass_on(group, outgoing, outgoing.new_empty(int(length)), distance)
                known += pickle.loads(incoming.numpy().data)
        self._last_heard = time.monotonic()
        messages = known[-self.rank :] + known[: -self.rank]
        for rank, each in enumerate(messages):
            if each.startswith(_FAILED):
                raise own_error if own_error and rank == self.rank else pickle.loads(each[1:])
        return messages

    def _pass_on(self, group: Any, outgoing: torch.Tensor, incoming: torch.Tensor, distance: int) -> torch.Tensor:
        receiving = group.recv([incoming], (self.rank + distance) % self.size, 0)
        group.send([outgoing], (self.rank - distance) % self.size, 0).wait()
        receiving.wait()
        return incoming

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """The group. A collective that fails or is interrupted leaves the ranks out of step, so it ends the group."""
        try:
            if self._connection is None:
                # A rank whose reading stalls says so at the timeout, and the others must still be listening then.
                patience = self._timeout + min(self._timeout / 2, 5.0)
                self._meeting = Meeting(self._members, self.rank, self._channel, patience)
                spares = _spares.get(self._kind)
                self._connection = self._meeting.connect(spares.pop() if spares else None)
            yield self._connection.group
        except BaseException as error:
            self.close()
            if not isinstance(error, RuntimeError):
                raise
            raise TopologyError(
                f"Data-parallel rank {self.rank} of {self.size} lost the other ranks: one has died or left, or did "
                f"not answer within the timeout of {self._timeout:g} s. Every rank must iterate the loader, for the "
                "same number of batches. Look for an earlier error on another rank; if a rank is only late, raise "
                f"`timeout`. Cause: {error}"
            ) from error


def require_agreement(everyone: list[dict[str, Any]], remedy: str) -> None:
    """Refuse ranks whose facts differ. `everyone` holds each rank's facts."""
    for rank, theirs in enumerate(everyone):
        for name in everyone[0] | theirs:
            if (first := everyone[0].get(name)) != (other := theirs.get(name)):
                raise TopologyError(
                    f"The ranks differ in {name}: rank 0 has {first!r:.300} and rank {rank} has {other!r:.300}. "
                    + remedy
                )


def _numbers(values: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # On the CPU, whatever torch's default device is.


def _view(buffer: Any) -> torch.Tensor:
    """Bytes as a tensor. Read-only memory is copied, because torch would warn about it."""
    return torch.from_numpy(np.require(np.frombuffer(buffer, np.uint8), requirements="W"))
