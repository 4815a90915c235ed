"""Tells a slow read from a stalled one. Code that reads calls `tick`; whoever waits for it listens."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from samestep.errors import DataError

_BAR_AFTER_SECONDS = 2.0
_SIGNAL = signal.SIGURG
"""Processes ignore it by default, so a late one does no harm. SIGALRM is often taken by user code."""
_watching: "list[Watchdog]" = []
"""The watchdogs whose calls are under way, from the outside in."""
_handlers: list[Any] = []
"""For each open watchdog, the signal's handler from before it. The first is the script's own."""
_listener: ContextVar[Callable[[], None]] = ContextVar("listener", default=lambda: None)


class Stalled(BaseException):
    """Nothing was read within the timeout. Like Ctrl-C, this passes through `except Exception` in the reading code."""


class _Aborted(BaseException):
    """Carries a listener's error through the reading code, which would take it for a read error."""


def stall_error(who: str, timeout: float, place: str = "") -> DataError:
    """The error for a read that has made no progress within the timeout."""
    near = f", near {place}" if place else ""
    return DataError(
        f"{who} has read nothing for {timeout:g} s{near}. Check the storage and the transforms, or raise `timeout`."
    )


def tick() -> None:
    """Report that reading has made progress."""
    try:
        _listener.get()()
    except Exception as error:
        raise _Aborted(error) from None


def listening[T](listener: Callable[[], None], function: Callable[[], T]) -> T:
    """`function()`, with each of its ticks passed to `listener`. An error of the listener ends the call."""
    token = _listener.set(listener)
    try:
        return function()
    except _Aborted as aborted:
        (error,) = aborted.args
    finally:
        _listener.reset(token)
    raise error


@contextmanager
def catching_up(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Shows a bar while reading up to a saved place takes long. Call the yielded function with the amount done."""
    start, bar = time.monotonic(), None

    def report(done: int) -> None:
        nonlocal bar
        tick()
        # tqdm's own `delay` would start its thread and take its lock for every unit that is opened.
        if bar is None and done < total and time.monotonic() - start >= _BAR_AFTER_SECONDS:
            bar = tqdm(desc="samestep: catching up", total=total, initial=done, unit=unit, unit_scale=True)
            stack.enter_context(bar)
        if bar is not None:
            bar.update(min(done, total) - bar.n)
            if done >= total:
                stack.close()

    with ExitStack() as stack:
        yield report


class Watchdog:
    """Interrupts a call that has not ticked for `timeout` seconds. The call stays on the calling thread.

    It uses a signal, which Python delivers only to the main thread. On other threads a call has no time limit.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._deadline = timeout, math.inf
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def call[T](self, function: Callable[[], T]) -> T:
        """`function()`, or `Stalled`. Its ticks also reach the listener that was there before."""
        if threading.current_thread() is not threading.main_thread():
            return function()
        if self._thread is None:
            _handlers.append(signal.signal(_SIGNAL, _interrupt_if_stalled))
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
        outer = _listener.get()

        def listener() -> None:
            self._deadline = math.inf  # Waiting for the other ranks is no stall.
            outer()
            self._deadline = time.monotonic() + self._timeout

        depth = len(_watching)
        try:
            _watching.append(self)
            self._deadline = time.monotonic() + self._timeout
            return listening(listener, function)
        finally:
            self._deadline = math.inf
            del _watching[depth:]

    def close(self) -> None:
        if self._thread and not self._closed.is_set():
            previous = _handlers.pop()
            if threading.current_thread() is threading.main_thread():
                signal.signal(_SIGNAL, previous or signal.SIG_DFL)
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout / 10, 1.0)):
            if time.monotonic() > self._deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def check(self) -> None:
        if (now := time.monotonic()) > self._deadline:
            self._deadline = now + self._timeout  # The reading code gets time to clean up.
            raise Stalled


def _interrupt_if_stalled(*_: Any) -> None:
    if _watching:
        _watching[-1].check()
