"""The one clock that samestep and the peers are timed with."""

import os
import resource
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil


class Case(NamedTuple):
    measure: Callable[[], dict]
    """Gives named numbers. Each is a cost or a constant, so the least of all runs is kept."""
    runs: int = 3
    limit_seconds: int = 300


class Clock:
    """Starts when it is made. It counts all threads, and the child processes that have ended."""

    def __init__(self):
        self._resident = psutil.Process().memory_info().rss
        self._cpu, self._wall = _cpu_seconds(), time.perf_counter()

    @property
    def seconds(self):
        return time.perf_counter() - self._wall

    def read(self):
        figures = {"cpu_seconds": _cpu_seconds() - self._cpu, "seconds": self.seconds}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return figures | {"peak_mib": max(peak - self._resident, 0) / 2**20}


def one_pass(build, key="input_ids"):
    """Build a loader and take all its batches, each as a tensor of int64 tokens."""
    children = set(psutil.Process().children())
    clock, first_seconds, samples, tokens = Clock(), None, 0, 0
    for batch in build():
        ids = (batch[key] if isinstance(batch, Mapping) else batch).long()
        first_seconds = first_seconds or clock.seconds
        samples, tokens = samples + ids.shape[0], tokens + ids.numel()
    figures = clock.read()
    assert set(psutil.Process().children()) <= children, "a worker is still running, so its CPU time is not counted"
    return figures | {"first_seconds": first_seconds, "samples": samples, "tokens": tokens}


def first_batch(build):
    """Build a loader and take one batch."""
    clock = Clock()
    batches = iter(build())
    next(batches)
    return clock.read()


def passing(build, runs=3):
    """The case that times one pass."""
    return Case(lambda: one_pass(build), runs)


def _cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
