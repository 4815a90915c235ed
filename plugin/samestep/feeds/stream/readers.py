"""Runs one rank's lanes: on the calling thread, or ahead of it in workers."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, cast

import torch

from samestep.errors import DataError, SamestepError
from samestep.feeds.stream.lanes import Lanes
from samestep.feeds.stream.reading import Reading
from samestep.feeds.stream.requests import Block, Request
from samestep.rows.wire import dumps
from samestep.runtime.progress import Stalled, Watchdog, listening, stall_error
from samestep.runtime.workers import process_context, starting_workers, tie_to_parent

_POLL_SECONDS, _GRACE_SECONDS = 0.1, 5.0
_REMOTE_THREADS = 64


class Readers:
    """Answers requests. `tick` is called again and again while the caller waits and the reading makes progress."""

    def __init__(self, readings: list[Reading], num_workers: int, timeout: float, tick: Callable[[], None]) -> None:
        self._readings, self._timeout, self._tick = readings, timeout, tick
        self._lanes, self._owner = Lanes(readings), os.getpid()
        self._watchdog = Watchdog(timeout)
        self._count = num_workers
        self._workers: dict[int, _Worker] = {}
        self._worker_of: dict[tuple[int, int], int] = {}
        self._pending: dict[tuple[int, int], tuple[_Worker, Future[Any]]] = {}

    def reads_ahead(self, source: int) -> bool:
        return self._count > 0 or self._waits_for_servers(source)

    def read_ahead(self, requests: list[Request]) -> None:
        """Start on what will be these lanes' next requests."""
        new = [each for each in requests if (each.source, each.lane) not in self._pending]
        self._lanes.prefetch([each for each in new if not self.reads_ahead(each.source)])
        by_worker = defaultdict(list)
        for request in new:
            if self.reads_ahead(request.source):
                by_worker[self._worker_for(request)].append(request)
        for worker, own in by_worker.items():
            if isinstance(worker, _Process):
                worker.prefetch(own)
            for request in own:
                self._pending[request.source, request.lane] = worker, worker.submit(request)

    def read(self, request: Request) -> Block | SamestepError:
        if not self.reads_ahead(request.source):
            try:
                return listening(self._tick, partial(self._watchdog.call, partial(self._lanes.read, request)))
            except Stalled:
                return stall_error("The loader", self._timeout, self._place(request))
        self.read_ahead([request])
        worker, future = self._pending.pop((request.source, request.lane))
        progress, since = worker.progress.value, time.monotonic()
        while not future.done() and not wait([future], _POLL_SECONDS).done:
            if worker.progress.value != progress:
                progress, since = worker.progress.value, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                return stall_error("A worker" if self._count else "The loader", self._timeout, self._place(request))
            self._tick()
        try:
            result: Block | SamestepError | bytes = future.result()
        except BrokenExecutor:
            return DataError(
                f"A worker has died near {self._place(request)}, perhaps for lack of memory. Resume from a checkpoint."
            )
        except Exception as error:
            return DataError(f"A worker cannot send {self._place(request)} and the rows after it: {error}")
        return pickle.loads(result) if isinstance(result, bytes) else result

    def close(self) -> None:
        if os.getpid() != self._owner:
            return  # Only the process that made the workers may stop them; forked children run this too.
        self._watchdog.close()
        self._lanes.close()
        workers = list(self._workers.values())
        for worker in workers:
            worker.interrupt()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.join(deadline)

    def _worker_for(self, request: Request) -> "_Worker":
        # Threads share memory with the caller, but also its random generators: user code needs processes.
        kind = _Thread if all(reading.stream.pure for reading in self._readings if reading.is_open) else _Process
        count = self._count
        if self._waits_for_servers(request.source) and (kind is _Thread or not count):
            kind, count = _Thread, max(count, _REMOTE_THREADS)
        number = self._worker_of.setdefault((request.source, request.lane), len(self._worker_of) % count)
        if number not in self._workers:
            self._workers[number] = kind(self._readings)
        return self._workers[number]

    def _waits_for_servers(self, source: int) -> bool:
        """Such a source's lanes get threads, also without workers, so that their requests overlap."""
        return self._readings[source].stream.pure and self._readings[source].layout.is_remote

    def _place(self, request: Request) -> str:
        unit, start, *_ = request.course[request.cursor.extents_done]
        name = self._readings[request.source].stream.unit_name(unit)
        return f"row {request.cursor.row} of {name}" + f", counted from byte {start}" * bool(start)


class _Thread:
    def __init__(self, readings: list[Reading]) -> None:
        self.progress, self._interrupted = SimpleNamespace(value=0), False
        self._tasks: SimpleQueue[tuple[Request, Future[Any]] | None] = SimpleQueue()
        # Not a ThreadPoolExecutor: a thread of that which hangs on storage would keep the process from ever ending.
        self._thread = threading.Thread(target=self._work, args=(Lanes(readings),), daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((request, future))
        return future

    def interrupt(self) -> None:
        self._interrupted = True
        self._tasks.put(None)

    def join(self, deadline: float) -> None:
        if self._thread is not threading.current_thread():  # The garbage collector may close a loader on any thread.
            self._thread.join(max(deadline - time.monotonic(), 0))

    def _work(self, lanes: Lanes) -> None:
        while (task := self._tasks.get()) and not self._interrupted:
            try:
                task[1].set_result(listening(self._tick, partial(lanes.read, task[0])))
            except Exception as error:
                task[1].set_exception(error)
            del task  # It holds the rows.
        lanes.close()

    def _tick(self) -> None:
        if self._interrupted:
            raise InterruptedError
        self.progress.value += 1


class _Process:
    def __init__(self, readings: list[Reading]) -> None:
        self._readings, self.progress = readings, multiprocessing.RawValue("q")
        arguments = readings, self.progress, os.getpid()
        self._executor = cast(Any, ProcessPoolExecutor(1, process_context(), _start_process, arguments))
        with starting_workers():
            self._executor.submit(int)  # Starts the process.
        (self._process,) = self._executor._processes.values()
        results = self._executor._result_queue._writer
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # The receiving thread needs the interpreter lock once per pipeful.
                fcntl.fcntl(results.fileno(), fcntl.F_SETPIPE_SZ, 1 << 20)
        # While this end is open, the executor waits for ever for the rest of a result whose sender was killed.
        results.close()

    def prefetch(self, requests: list[Request]) -> None:
        if requests := [each for each in requests if self._readings[each.source].layout.is_remote]:
            with suppress(BrokenExecutor):  # `submit` reports that.
                self._executor.submit(_prefetch_in_process, requests)

    def submit(self, request: Request) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future = self._executor.submit(_read_in_process, request)
        except BrokenExecutor as error:
            future.set_exception(error)
        return future

    def interrupt(self) -> None:
        self._process.kill()

    def join(self, deadline: float) -> None:
        self._executor.shutdown()
        self._process.close()


_Worker = _Thread | _Process
"""A pool of one, so that a lane always comes back to the worker that has it open."""

_lanes: Lanes
_read: Callable[[Request], Block | SamestepError]


def _start_process(readings: list[Reading], progress: Any, parent: int) -> None:
    def tick() -> None:
        progress.value += 1

    def read(request: Request) -> Block | SamestepError:
        return listening(tick, partial(_lanes.read, request))

    global _lanes, _read
    _lanes, _read = Lanes(readings), read
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends its workers.
    torch.set_num_threads(1)
    tie_to_parent(parent)


def _prefetch_in_process(requests: list[Request]) -> None:
    _lanes.prefetch(requests)


def _read_in_process(request: Request) -> bytes:
    # The executor's own pickler would spend a shared-memory file on every tensor.
    return dumps(_read(request))
