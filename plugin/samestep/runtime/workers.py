"""Maps a function over tasks in torch's DataLoader workers."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.errors import DataError
from samestep.rows.nested import pin
from samestep.rows.wire import split

_WATCH_SECONDS = 0.5
_END = object()
_ALIGNMENT = 64
_ATOMIC_BYTES = 3072
"""A pipe takes this in one write. After half a message from a killed worker, torch would wait for ever."""


def process_context() -> BaseContext:
    """Fork where that is usual, so that data sets with lambdas work and nothing is imported again."""
    return multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def in_workers(
    function: Callable[[Any], Any], tasks: Iterable[Any], num_workers: int, *, pin_memory: bool, timeout: float
) -> Generator[Any, None, None]:
    """`map(function, tasks)`, computed ahead. The workers end with the generator."""
    with starting_workers():
        loader = DataLoader(
            _Calls(function),
            batch_size=None,
            sampler=tasks,
            num_workers=num_workers,
            collate_fn=unchanged,
            pin_memory=pin_memory,
            multiprocessing_context=process_context(),
            timeout=timeout,
            worker_init_fn=partial(tie_to_parent, os.getpid()),
            generator=torch.Generator(),  # Otherwise iter() draws from training's generator.
        )
    with closing(results_of(loader)) as results:
        for result in results:
            yield result.open() if isinstance(result, _Sealed) else result


def results_of(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """Iterates a DataLoader that has workers, explains their failures, and ends them unless they are persistent."""
    results: Any = loader._iterator  # Persistent workers may have died since the last epoch.
    keep_workers = loader.persistent_workers
    try:
        _require_alive(results)
        with starting_workers():
            results = iter(loader)
        while True:
            with _watching(results):
                result = next(results, _END)
            if result is _END:
                return
            yield result
    except Exception as error:
        keep_workers, loader._iterator = False, None
        if str(error).startswith("DataLoader timed out"):
            remedy = "Check the storage and the transforms, or raise `timeout`."
            raise DataError(f"A worker has read nothing for {loader.timeout:g} s. {remedy}") from None
        # A dying worker breaks its connections a moment before it counts as dead.
        has_died = str(error).startswith("DataLoader worker (pid")
        if not (
            has_died or (results is not None and wait([worker.sentinel for worker in results._workers], _WATCH_SECONDS))
        ):
            raise
        raise DataError(f"A worker has died, perhaps for lack of memory. Resume from a checkpoint. {error}") from error
    finally:
        # Left to the garbage collector, the workers would live as long as any traceback that has seen them.
        if results is not None and not keep_workers:
            results._shutdown_workers()


@contextmanager
def _watching(results: Any) -> Iterator[None]:
    """torch raises a worker's death from a signal handler, wherever the program is. This confines that to the block."""
    if not results._worker_pids_set:
        torch._C._set_worker_pids(id(results), tuple(worker.pid for worker in results._workers))
        results._worker_pids_set = True
    try:
        _require_alive(results)
        yield
    finally:
        if results._worker_pids_set:
            torch._C._remove_worker_pids(id(results))
            results._worker_pids_set = False


def _require_alive(results: Any) -> None:
    # The worker of a stream ends by itself, with the code 0, when it has no more rows.
    for worker in () if results is None else results._workers:
        if worker.exitcode:
            raise RuntimeError(f"DataLoader worker (pid {worker.pid}) has ended with the code {worker.exitcode}.")


@contextmanager
def starting_workers() -> Iterator[None]:
    """Hides torch's advice on the number of workers, and Python's on forking a process that has threads.

    Forked workers cannot use a GPU, so they get the CPU as their default device.
    """
    on_cpu = torch.get_default_device().type == "cpu"
    with warnings.catch_warnings(action="ignore"), nullcontext() if on_cpu else torch.device("cpu"):
        yield


def tie_to_parent(parent: int, worker_id: int = 0) -> None:
    """Make this worker end when its parent dies, and not before."""
    # A job that catches SIGTERM in order to save needs its workers until then. The parent's own SIGTERM still counts.
    caught = sys.platform == "linux" and callable(signal.getsignal(signal.SIGTERM))

    forked_by = os.getppid()  # Not `parent` under a fork server, or if that has died already.

    def watch() -> None:
        while os.getppid() == forked_by and _is_alive(parent):
            if not caught:
                time.sleep(_WATCH_SECONDS)
            elif (received := signal.sigtimedwait({signal.SIGTERM}, _WATCH_SECONDS)) and received.si_pid == parent:
                break
        os._exit(0)  # An orderly exit would wait for ever to send results that nobody reads.

    if caught:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=watch, daemon=True).start()


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        return _Sealed(self._function(task))


class _Sealed:
    """A result on its way from a worker, in at most one shared-memory file.

    torch would spend a descriptor on every tensor, and would lose a result that cannot be pickled without an error.
    """

    def __init__(self, result: Any) -> None:
        parts = split(result)
        self._sizes = [len(part) for part in parts]
        self._starts = [0, *accumulate(size + -size % _ALIGNMENT for size in self._sizes)]
        self._memory: Any = parts[0]
        if self._starts[-1] > _ATOMIC_BYTES:
            self._memory = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(self._starts[-1]))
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


def unchanged(value: Any) -> Any:
    return value
