"""Maps a function over tasks in torch's DataLoader workers."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.errors import DataError

_WATCH_SECONDS = 0.5


def process_context() -> BaseContext:
    """Fork where that is usual, so that data sets with lambdas work and nothing is imported again."""
    return multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def in_workers(
    function: Callable[[Any], Any], tasks: Iterable[Any], num_workers: int, *, pin_memory: bool, timeout: float
) -> Generator[Any, None, None]:
    """`map(function, tasks)`, computed ahead. The workers end with the generator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's advice on the number of workers.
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
        results: Any = iter(loader)
    try:
        yield from results
    except Exception as error:
        if str(error).startswith("DataLoader timed out"):
            remedy = "Check the storage and the transforms, or raise `timeout`."
            raise DataError(f"A worker has read nothing for {timeout:g} s. {remedy}") from None
        if all(worker.is_alive() for worker in results._workers):
            raise
        raise DataError(f"A worker has died, perhaps for lack of memory. Resume from a checkpoint. {error}") from error
    finally:
        # Left to the garbage collector, the workers would live as long as any traceback that has seen them.
        results._shutdown_workers()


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
        return self._function(task)


def unchanged(value: Any) -> Any:
    return value
