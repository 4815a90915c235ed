"""Runs groups of cases, each run in a process of its own."""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module

from benchmarks.setting import FOLDER, SMALL

WARM_BYTES = 1 << 30
FORK = multiprocessing.get_context("fork")


def forked(function, *arguments):
    """The result of a call in a new process."""
    with ProcessPoolExecutor(1, FORK) as process:
        return process.submit(function, *arguments).result()


def run_group(group, names):
    """The runs of the named cases, or of all the group's if none is named. A case that failed has no runs."""
    try:
        return forked(_run_group, group, names)
    except Exception:
        traceback.print_exc()
        return {f"{group}.{name}": [] for name in names or ["all"]}


def _run_group(group, names):
    # The frameworks print a great deal, so the terminal gets only our own lines.
    log = FOLDER / f"{group}.log"
    with os.fdopen(os.dup(1), "w", buffering=1) as terminal, log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        module = _module(group)
        if unknown := set(names) - set(module.CASES):
            raise ValueError(f"{group} has no case {sorted(unknown)}. It has {list(module.CASES)}.")
        if hasattr(module, "prepare"):
            forked(module.prepare)
        counts = {name: 1 if SMALL else module.CASES[name].runs for name in names or module.CASES}
        runs, failed = {name: [] for name in counts}, set()
        # The cases take turns, so that a slow minute on the machine does not fall on one of them.
        for turn in range(max(counts.values())):
            due = [name for name, count in counts.items() if turn < count and name not in failed]
            for name, result in _start(group, due):
                try:
                    runs[name].append(result())
                except Exception:
                    failed.add(name)
                    print(f"{group}.{name} failed; see also {log}\n{traceback.format_exc()}", file=terminal)
                else:
                    figures = (f"{key}={value:.4g}" for key, value in runs[name][-1].items() if key != "course")
                    print(f"{group}.{name}:", *figures, file=terminal)
    return {f"{group}.{name}": [] if name in failed else each for name, each in runs.items()}


def _start(group, names):
    """Each name with a call that gives its figures. In a group that times nothing, two cases run at once."""
    if getattr(_module(group), "IS_TIMED", True):
        yield from ((name, partial(_run, group, name)) for name in names)
    else:
        with ProcessPoolExecutor(2, FORK) as processes:
            yield from [(name, processes.submit(_run, group, name).result) for name in names]


def _warm_memory():
    """A virtual machine's host takes idle memory back. Its first touch can then cost more than the work itself."""
    with mmap.mmap(-1, WARM_BYTES, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(WARM_BYTES // mmap.PAGESIZE)


def _run(group, name):
    gc.freeze()  # Otherwise the run's first full collection would copy all of this process's memory.
    _warm_memory()
    figures, modules = forked(_measure, group, name)
    # What a library imports at first use is then outside the timed part of the later runs.
    for module in modules:
        with suppress(ImportError):
            import_module(module)
    return figures


def _measure(group, name):
    case = _module(group).CASES[name]
    signal.alarm(case.limit_seconds)
    imported = set(sys.modules)
    figures = case.measure()
    return figures, [module for module in list(sys.modules) if module not in imported]


def _module(group):
    return import_module(f"benchmarks.cases.{group}")
