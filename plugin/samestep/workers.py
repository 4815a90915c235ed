"""Maps a function over tasks in torch's DataLoader workers."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.errors import DataError


def process_context() -> BaseContext:
    """Fork where that is usual, so that data sets with lambdas work and nothing is imported again."""
    return multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def in_workers(
    function: Callable[[Any], Any], tasks: Iterable[Any], num_workers: int, *, pin_memory: bool
) -> Generator[Any, None, None]:
    """`map(function, tasks)`, computed ahead. The workers end with the generator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's advice on the number of workers.
        loader = DataLoader(
            _Calls(function),
            batch_size=None,
            sampler=tasks,
            num_workers=num_workers,
            collate_fn=_unchanged,
            pin_memory=pin_memory,
            multiprocessing_context=process_context(),
            worker_init_fn=outlive_sigterm,
            generator=torch.Generator(),  # Otherwise iter() draws from training's generator.
        )
        results: Any = iter(loader)
    try:
        yield from results
    except RuntimeError as error:
        if "DataLoader worker (pid" not in str(error):
            raise
        raise DataError(f"A worker has died, perhaps for lack of memory. Resume from a checkpoint. {error}") from error
    finally:
        # Left to the garbage collector, the workers would live as long as any traceback that has seen them.
        results._shutdown_workers()


def outlive_sigterm(_: int) -> None:
    """Keep a worker of torch's alive if the job catches SIGTERM to save first. Its parent can still end it."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    parent = os.getppid()
    if sys.platform == "linux" and callable(signal.getsignal(signal.SIGTERM)):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait_for_parent, daemon=True).start()


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        return self._function(task)


def _unchanged(value: Any) -> Any:
    return value
