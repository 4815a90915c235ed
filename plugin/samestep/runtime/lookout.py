"""Tells all ranks when one of them cannot make its batch, before they wait for it in the model's collectives."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from samestep.errors import DataError, TopologyError
from samestep.runtime.exchange import Exchange
from samestep.runtime.faults import public
from samestep.runtime.meeting import CannotConnect

PATIENCE_SECONDS = 10.0
"""How long a rank waits for the others at a loop's first batch. After that it is taken to be iterating alone."""


_unanswered: set[str] = set()
"""The channels on which this process was last alone. A script may build a new loader for each lone evaluation."""


@dataclass
class _Request:
    """One rank's request for one batch."""

    place: tuple[int, bool]
    """The position, and whether gradients are on: an evaluation on one rank must not pair with the others' training."""
    failure: str | None = None
    """What went wrong on this rank, and in the end on any rank."""
    met: bool = False
    """True once all ranks are known to be fetching this batch, so that their answer is sure to come."""
    left: bool = False
    """True if this rank has gone on without the answer."""
    fetched: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)


class Lookout:
    """Asks the other ranks, at every batch of one loop, whether any of them has failed.

    One rank may iterate indexed data alone, so the others may never answer. Until they have, the collectives run on a
    thread, which the caller can leave behind. From then on they need no thread: a rank that leaves the loop hangs up.
    """

    def __init__(self, exchange: Exchange, channel: str) -> None:
        self._exchange, self._channel, self._owner = exchange, channel, os.getpid()
        self._latest: _Request | None = None
        self._patience = 0.0 if channel in _unanswered else PATIENCE_SECONDS
        self._together = False
        self._unreachable: CannotConnect | None = None

    def watch[T](self, position: int, fetch: Callable[[], T]) -> T:
        """This rank's batch from `fetch`, unless it or another rank fails to make its batch at this position."""
        if (latest := self._latest) and not latest.answered.wait(None if latest.met else 0):
            return fetch()
        request = None if self._together else _Request((position, torch.is_grad_enabled()))
        try:
            if request:
                self._latest = request
                threading.Thread(target=self._meet, args=(request,), daemon=True).start()
            try:
                batch = fetch()
            except TopologyError:
                raise
            except Exception as error:
                text = f"Rank {self._exchange.rank} cannot make its batch. {type(error).__name__}: {error}"
                self._share(None if isinstance(error, StopIteration) else text, request)
                raise
            if failure := self._share(None, request):
                raise DataError(public(failure))
            if self._unreachable:
                raise self._unreachable
            return batch
        finally:
            if request:
                request.left = True
                request.fetched.set()

    def close(self, finished: bool) -> None:
        """`finished` says that the loop has run to its end."""
        if os.getpid() != self._owner:
            return  # A forked worker has copies of the parent's connections, and must not end them.
        if finished and self._together:
            return self._exchange.release()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            done = self._latest is None or self._latest.answered.wait(0.01)
            self._exchange.close()  # Also if the thread has only just begun to connect.
            if done or time.monotonic() > deadline:
                return

    def _share(self, failure: str | None, request: _Request | None) -> str | None:
        """The failure of any rank, as far as the others answer."""
        if request is None:
            with self._unless_lost():
                return self._first_failure(failure)
            return None
        request.failure = failure
        request.fetched.set()
        if request.answered.wait(self._patience) or (request.met and request.answered.wait()):
            return request.failure
        _unanswered.add(self._channel)
        return None

    def _first_failure(self, own: str | None) -> str | None:
        return next(filter(None, self._exchange.all_gather(own))) if self._exchange.any(own is not None) else None

    def _meet(self, request: _Request) -> None:
        try:
            with self._unless_lost():
                while len(set(self._exchange.all_gather(request.place))) > 1:
                    # The places differ. If a rank has left its request behind, its next one may match, so ask again.
                    left, self._patience = request.left, PATIENCE_SECONDS
                    if not self._exchange.any(left) or left:
                        return
                request.met = self._together = True
                _unanswered.discard(self._channel)
                request.fetched.wait()
                request.failure = self._first_failure(request.failure)
        finally:
            request.answered.set()

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        try:
            yield
        except CannotConnect as error:
            self._unreachable = error
        except (TopologyError, ValueError):  # torch raises the second once the process group is destroyed.
            # A rank has left its loop or died. The next batch looks for it without waiting.
            self._together, self._patience = False, 0.0
