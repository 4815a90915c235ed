"""Makes a read's first requests early, in a thread. It is for streams with user code, whose lanes take turns."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from samestep.runtime.faults import retry_limit

type Ranges = dict[tuple[str, int, int], bytes]

_MOST_WAITING = 256
_recording: ContextVar[Ranges | None] = ContextVar("recording", default=None)


class Prefetched:
    """A trial of a read records the ranges that it fetches, and the read itself then finds them here."""

    def __init__(self) -> None:
        self._trials: dict[Hashable, tuple[threading.Thread, Ranges]] = {}
        self._ready: Ranges = {}

    def start(self, name: Hashable, trial: Callable[[], object]) -> None:
        def run() -> None:
            _recording.set(ranges)
            with suppress(Exception), retry_limit(0):  # The read itself deals with errors.
                trial()

        ranges: Ranges = {}
        thread = threading.Thread(target=run, daemon=True)
        # A forked worker lacks its parent's threads. One trial may start another, so two threads can get here at once.
        if self._trials.setdefault((os.getpid(), name), (thread, ranges))[0] is thread:
            thread.start()
            for old in list(self._trials)[:-_MOST_WAITING]:
                self._trials.pop(old, None)

    @contextmanager
    def used(self, name: Hashable) -> Iterator[None]:
        thread, ranges = self._trials.pop((os.getpid(), name), (None, {}))
        if thread and thread.is_alive():
            thread.join()
        places = list(ranges)
        while ranges:
            self._ready.update([ranges.popitem()])
        try:
            yield
        finally:
            for place in places:
                self._ready.pop(place, None)

    def fetched(self, place: tuple[str, int, int], fetch: Callable[[], bytes]) -> bytes:
        if (ranges := _recording.get()) is None:
            return self._ready.pop(place, None) or fetch()
        ranges[place] = fetch()
        return ranges[place]

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetched, ()
