"""Kills a job in the middle of several runs at once, and reads back what each run trained on."""

import json
import os
import signal
from collections import defaultdict
from functools import partial

import pytest
import torch.distributed as dist

from tests.support.ranks import run_processes


def kill():
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def run_killed(size, function, *args):
    with pytest.raises(AssertionError, match=r"exit codes \[-9(, -9)*\]\s*(\nassert|$)"):
        run_processes(size, function, *args)


def all_under_way(train, cases):
    """`train(case, pause)` calls `pause` at some step. That starts the next case, and after the last comes SIGKILL."""
    if not cases:
        kill()
    train(cases[0], partial(all_under_way, train, cases[1:]))


def note(folder, step, samples):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"rank{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        print(json.dumps([step, samples]), file=file)


def take_notes(folder):
    """The samples of each step, over all ranks and sorted. The notes are then deleted."""
    steps = defaultdict(list)
    for path in list(folder.glob("rank*.jsonl")):
        for step, samples in map(json.loads, path.read_text().splitlines()):
            steps[tuple(step) if isinstance(step, list) else step] += samples
        path.unlink()
    return {step: sorted(steps[step]) for step in sorted(steps)}
