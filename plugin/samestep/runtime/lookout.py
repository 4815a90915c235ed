"""Tells all ranks when one of them cannot make its batch, before they wait for it in the model's collectives."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from samestep.errors import DataError, TopologyError
from samestep.runtime.exchange import Exchange
from samestep.runtime.faults import public

PATIENCE_SECONDS = 10.0
"""How long a rank waits for the others to ask for their batch. After that it is taken to be iterating alone."""

T = TypeVar("T")


@dataclass
class _Call:
    """One rank's request for one batch."""

    position: int
    failure: str | None = None
    """What went wrong on this rank, and in the end on any rank."""
    fetched: threading.Event = field(default_factory=threading.Event)
    met: bool = False
    """True once all ranks are known to be fetching this batch, so that their answer is sure to come."""
    left: bool = False
    """True if this rank has gone on without the answer."""


class Lookout:
    """Compares notes with the other ranks at every batch.

    One rank may iterate indexed data alone, so the others may never answer. The collectives therefore run on a
    thread, which the caller can leave behind. It does not wait again until the others have answered that thread.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._owner = exchange, os.getpid()
        self._thread: threading.Thread | None = None
        self._patience = PATIENCE_SECONDS

    def watch(self, position: int, fetch: Callable[[], T]) -> T:
        """This rank's batch from `fetch`, unless it or another rank fails to make its batch at this position."""
        if self._thread and self._thread.is_alive():
            return fetch()
        call = _Call(position)
        thread = self._thread = threading.Thread(target=self._compare_notes, args=(call,), daemon=True)
        try:
            thread.start()
            try:
                batch = fetch()
            except TopologyError:
                raise
            except Exception as error:
                if not isinstance(error, StopIteration):
                    call.failure = f"Rank {self._exchange.rank} cannot make its batch. {type(error).__name__}: {error}"
                self._await(thread, call)
                raise
            if self._await(thread, call) and call.failure:
                raise DataError(public(call.failure))
            return batch
        finally:
            call.left = True
            call.fetched.set()

    def close(self) -> None:
        if os.getpid() != self._owner:
            return  # A forked worker has copies of the parent's connections, and must not end them.
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._exchange.close()
        while self._thread and self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.01)
            self._exchange.close()

    def _await(self, thread: threading.Thread, call: _Call) -> bool:
        """Whether the other ranks have answered."""
        call.fetched.set()
        thread.join(self._patience)
        if call.met:
            thread.join()
        return not thread.is_alive()

    def _compare_notes(self, call: _Call) -> None:
        try:
            while len(set(self._exchange.all_gather(call.position))) > 1:
                # A rank that went on alone is heard late. Its next call may be for this batch, so ask again.
                left = call.left
                if not any(self._exchange.all_gather(left)) or left:
                    return
            call.met, self._patience = True, PATIENCE_SECONDS
            call.fetched.wait()
            call.failure = next(filter(None, self._exchange.all_gather(call.failure)), None)
        except (TopologyError, ValueError):  # torch raises the second once the process group is destroyed.
            self._patience = 0.0  # A rank has closed its loader or died. The next batch looks for it without waiting.
