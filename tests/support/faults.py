"""Ways to make a loader fail or be interrupted at a chosen place."""

import sys
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tests.support.data import document

ROWS = [document(n) for n in range(48)]


class Holed:
    def __init__(self, hole, seconds=0):
        self.hole, self.seconds = hole, seconds

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        if index == self.hole:
            time.sleep(self.seconds)
            raise KeyError("no such picture")
        return ROWS[index]


def picky(rows):
    if any(row["id"] == 15 for row in rows):
        raise ValueError("no such picture")
    return rows


def train(loader):
    """Trains as a script does that stays alive after an error. A rank left in the all-reduce never ends."""
    try:
        for _ in loader:
            dist.all_reduce(torch.ones(1))
    except Exception as error:
        dist.barrier()
        return str(error), loader.state_dict()
    return None


@contextmanager
def at_call(number, handler):
    """Runs the handler where a signal's would run: at a function call inside the loader's `next`."""
    calls, inside = 0, False

    def profile(frame, event, _):
        nonlocal calls, inside
        if frame.f_code.co_name == "_next" and event in ("call", "return"):
            inside = event == "call"
        elif inside and event in ("call", "c_return") and "samestep" in frame.f_code.co_filename:
            calls += 1
            if calls == number:
                sys.setprofile(None)  # Profiling the rest would only cost time.
                handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt
