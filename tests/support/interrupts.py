"""What must hold for any loader when a signal arrives inside it. `batches(loader)` iterates it for ever."""

import random
from itertools import islice

from tests.support.faults import at_call, interrupt


def count_harmless_interrupts(make, batches, *, length, runs, calls):
    """Interrupts loops within so many calls, asserts that each gets all its batches, and counts the interrupts."""
    expected, draw, interrupts = list(islice(batches(make()), length)), random.Random(0), 0
    for _ in range(runs):
        loader, got, reach = make(), [], calls
        while len(got) < len(expected):
            reach *= 2  # Starting again may take more calls than that.
            try:
                with at_call(draw.randrange(1, reach // 2), interrupt):
                    for each in islice(batches(loader), len(expected) - len(got)):
                        got.append(each)
            except KeyboardInterrupt:
                interrupts += 1
        assert got == expected
    return interrupts


def count_sound_saves(make, batches, *, length, runs, calls):
    """Saves states within so many calls, asserts that each goes on with the batch being made, and counts them."""
    expected, draw, saves = list(islice(batches(make()), length + 10)), random.Random(1), []

    def run():
        loader, got = make(), []
        with at_call(draw.randrange(1, calls), lambda: saves.append((len(got), loader.state_dict()))):
            for each in islice(batches(loader), length):
                got.append(each)
        return got

    assert all(run() == expected[:length] for _ in range(runs))
    for done, state in saves:
        resumed = make()
        resumed.load_state_dict(state)
        assert list(islice(batches(resumed), 10)) == expected[done : done + 10]
    return len(saves)
