"""Maps a function over tasks in torch's DataLoader workers."""

import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from samestep.errors import DataError
from samestep.rows.nested import pin
from samestep.rows.wire import split
from samestep.runtime.progress import stall_error
from samestep.runtime.torch_internals import (
    NotReady,
    deaths_raised_here,
    next_within,
    processes_of,
    shared_bytes,
    stop_workers,
)

_WATCH_SECONDS = 0.5
_END = object()
_ALIGNMENT = 64
_ATOMIC_BYTES = 3072
"""A pipe takes this much in one write. Larger results avoid the pipe: torch would wait for ever for the rest of a
message whose sender was killed."""
_starting = ContextVar("starting", default=False)


def process_context() -> BaseContext:
    """Fork where that is usual, so that data sets with lambdas work and nothing is imported again."""
    return multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def script_context() -> BaseContext:
    """The start method that the script has set. Python's default, a fork server from 3.14, counts as no choice."""
    method, default = multiprocessing.get_start_method(allow_none=True), multiprocessing.get_all_start_methods()[0]
    return process_context() if method in (None, default) else multiprocessing.get_context(method)


def in_workers(
    function: Callable[[Any], Any], tasks: Iterable[Any], num_workers: int, *, pin_memory: bool, timeout: float
) -> Generator[Any, None, None]:
    """`map(function, tasks)`, computed ahead. The workers end with the generator."""
    call, context = partial(_packed_call, function), process_context()
    pool = WorkerPool(
        call, num_workers=num_workers, pin_memory=pin_memory, timeout=timeout, multiprocessing_context=context
    )
    return pool.map(tasks)


def in_one_worker[T](function: Callable[[], T], timeout: float) -> T:
    """`function()` in another process. A file that it opens is then not shared by the workers that are forked later."""
    (result,) = in_workers(partial(_call_without_task, function), [None], 1, pin_memory=False, timeout=timeout)
    return result  # type: ignore[no-any-return]


class WorkerPool:
    """The workers of a DataLoader, which call a function on tasks. They start with `map`.

    `options` are the DataLoader's. `dataset` is what user code finds in `get_worker_info()`, and `seed` decides the
    seeds that it finds there.
    """

    def __init__(self, function: Callable[[Any], Any], *, dataset: Any = None, seed: int = 0, **options: Any) -> None:
        self._function, self._seed, self._options = function, seed, options
        self._owner = os.getpid()
        options["worker_init_fn"] = partial(_start_worker, self._owner, dataset, options.get("worker_init_fn"))
        self._tasks = _Tasks()
        self._loader: DataLoader[Any] | None = None
        self._iterator: Any = None

    def map(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """The result of each task, in order. The workers end with the generator, unless they are persistent."""
        persistent, iterator = self._options.get("persistent_workers"), None
        if not persistent:
            self.close()
        self._tasks.current = tasks
        try:
            self._require_alive()  # Persistent workers may have died since the last call.
            with starting_workers():
                self._loader = self._new_loader() if self._loader is None else self._loader
                self._iterator = iterator = iter(self._loader)
            while self._iterator is iterator:
                if (result := self._next(iterator)) is _END:
                    return
                yield result.open() if isinstance(result, _Packed) else result
            raise DataError("The workers were stopped during a pass. Iterate the loader again.")
        except Exception as error:
            explained = self._explain(error)
            self.close()
            if explained:
                raise explained from error
            raise
        finally:
            # Left to the garbage collector, the workers would live as long as any traceback that has seen them.
            if not persistent and self._iterator is iterator:
                self.close()

    def close(self) -> None:
        """Stop the workers. The next `map` starts new ones."""
        iterator, self._iterator, self._loader, self._tasks.current = self._iterator, None, None, ()
        # Only the process that made the workers may stop them; forked children run this too.
        if iterator is not None and os.getpid() == self._owner:
            stop_workers(iterator)

    def _new_loader(self) -> DataLoader[Any]:
        generator = torch.Generator().manual_seed(self._seed)  # Otherwise iter() draws from training's generator.
        calls = _Calls(self._function)
        return DataLoader(calls, None, sampler=self._tasks, collate_fn=_unchanged, generator=generator, **self._options)

    def _next(self, iterator: Any) -> Any:
        """torch notices a worker that has ended with the code 0 only when a wait times out, so the waits are short."""
        deadline = time.monotonic() + (self._options.get("timeout") or math.inf)
        with deaths_raised_here(iterator):
            while time.monotonic() < deadline:
                self._require_alive()
                with suppress(NotReady):
                    return next_within(iterator, _WATCH_SECONDS, _END)
        raise stall_error("A worker", self._options["timeout"])

    def _processes(self) -> list[BaseProcess]:
        return [] if self._iterator is None else processes_of(self._iterator)

    def _require_alive(self) -> None:
        for process in self._processes():
            if process.exitcode is not None:
                raise RuntimeError(f"DataLoader worker (pid {process.pid}) has ended with the code {process.exitcode}.")

    def _explain(self, error: Exception) -> DataError | None:
        """A clearer error, if a worker is stuck or dead."""
        if str(error).startswith("DataLoader timed out"):
            return stall_error("A worker", self._options["timeout"])
        # A dying worker breaks its connections a moment before it counts as dead.
        sentinels = [process.sentinel for process in self._processes()]
        if str(error).startswith("DataLoader worker (pid") or (sentinels and wait(sentinels, _WATCH_SECONDS)):
            return DataError(f"A worker has died, perhaps for lack of memory. Resume from a checkpoint. {error}")
        return None


@contextmanager
def starting_workers() -> Iterator[None]:
    """Hides torch's advice on the number of workers, and Python's on forking a process that has threads.

    Forked workers cannot use a GPU, so they get the CPU as their default device.
    """
    on_cpu, token = torch.get_default_device().type == "cpu", _starting.set(True)
    try:
        with warnings.catch_warnings(action="ignore"), nullcontext() if on_cpu else torch.device("cpu"):
            yield
    finally:
        _starting.reset(token)


def is_starting_workers() -> bool:
    """True in a process that has just been forked as one of samestep's workers."""
    return _starting.get()


def _leave_inherited_garbage() -> None:
    """A worker that freed its parent's pinned memory, CUDA events or gRPC channels would crash or hang."""
    if _starting.get():
        gc.freeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_inherited_garbage)


def tie_to_parent(parent: int) -> None:
    """Make this worker end when its parent dies, and not before."""
    # A job that catches SIGTERM in order to save still needs its workers, so they then obey only the parent's SIGTERM.
    caught = sys.platform == "linux" and callable(signal.getsignal(signal.SIGTERM))
    forked_by = os.getppid()  # Not `parent` under a fork server, or if that has died already.

    def watch() -> None:
        while os.getppid() == forked_by and _is_alive(parent):
            if not caught:
                time.sleep(_WATCH_SECONDS)
            elif (received := signal.sigtimedwait({signal.SIGTERM}, _WATCH_SECONDS)) and received.si_pid == parent:
                break
        os._exit(0)  # A normal exit would wait for ever, to send results that nobody reads.

    if caught:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=watch, daemon=True).start()


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def _start_worker(parent: int, dataset: Any, own_init: Callable[[int], None] | None, worker_id: int) -> None:
    tie_to_parent(parent)
    # After Ctrl-C the training loop may go on. If it does not, the parent ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if dataset is not None:
        object.__setattr__(get_worker_info(), "dataset", dataset)  # torch has made the worker info read-only.
    if own_init:
        own_init(worker_id)


class _Tasks:
    """A sampler whose tasks can be replaced, so that persistent workers can serve one `map` after another."""

    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        return self._function(task)


class _Packed:
    """A result on its way from a worker, in at most one shared-memory file.

    torch would spend a descriptor on every tensor, and would lose a result that cannot be pickled without an error.
    """

    def __init__(self, result: Any) -> None:
        parts = split(result)
        self._sizes = [len(part) for part in parts]
        self._starts = [0, *accumulate(size + -size % _ALIGNMENT for size in self._sizes)]
        self._memory: Any = parts[0]
        if self._starts[-1] > _ATOMIC_BYTES:
            self._memory = shared_bytes(self._starts[-1])
            for place, part in zip(self._parts(), parts, strict=True):
                place[:] = part

    def open(self) -> Any:
        head, *buffers = self._parts()
        return pickle.loads(head, buffers=buffers)

    def pin_memory(self) -> Any:
        """torch calls this in its pinning thread."""
        return pin(self.open())

    def _parts(self) -> list[memoryview]:
        memory = memoryview(self._memory if isinstance(self._memory, bytes) else self._memory.numpy())
        return [memory[start : start + size] for start, size in zip(self._starts, self._sizes, strict=False)]


def _packed_call(function: Callable[[Any], Any], task: Any) -> _Packed:
    return _Packed(function(task))


def _call_without_task[T](function: Callable[[], T], _: None) -> T:
    return function()


def _unchanged(value: Any) -> Any:
    return value
