"""Who gets which position, and where an epoch and its steps end."""

from typing import NamedTuple, Self

import numpy as np

from samestep.errors import ConfigError
from samestep.order.arrays import Ints

_REMEMBERED_RUNS = 512


class LastStep(NamedTuple):
    """An epoch's last step: the positions from `start` to `end` are real, and padding fills it up to `stop`."""

    start: int
    end: int
    stop: int

    @classmethod
    def of(cls, step_start: int, step_size: int, pass_end: int, drop_last: bool) -> Self:
        """The last step when steps go on from `step_start`. It lies before that if no step is left."""
        steps = (pass_end - step_start + (0 if drop_last else step_size - 1)) // step_size
        stop = step_start + steps * step_size
        return cls(stop - step_size, min(stop, pass_end), stop)


class Dealer(NamedTuple):
    """Micro-batch `m` of rank `r` starts `(m * size + r) * micro_batch_size` after the first position."""

    rank: int
    size: int
    micro_batch_size: int

    @property
    def total(self) -> int:
        return self.size * self.micro_batch_size

    def positions(self, first: int, stop: int, last: LastStep | None, ranks: Ints) -> Ints:
        """The positions from `first` to `stop` that these ranks get, as [micro-step, rank, sample]."""
        within = ranks[:, None] * self.micro_batch_size + np.arange(self.micro_batch_size)
        positions = np.arange(first, stop, self.total)[:, None, None] + within
        if last and last.end < stop:
            padding = last.start + (positions - last.start) % (last.end - last.start)
            return np.where(positions < last.end, positions, padding)
        return positions


class StepLog:
    """Which positions each step held, as runs of equal steps: (first step, its position, samples per step)."""

    def __init__(self, runs: list[tuple[int, int, int]]) -> None:
        self.runs = list(runs)

    @property
    def latest_size(self) -> int:
        return self.runs[-1][2] if self.runs else 0

    def record(self, step: int, position: int, size: int) -> None:
        if self.runs:
            first, start, run_size = self.runs[-1]
            if size == run_size and position == start + (step - first) * size:
                return
        self.runs = [*self.runs[1 - _REMEMBERED_RUNS :], (step, position, size)]

    def positions(self, step: int, now: int) -> tuple[int, int]:
        """Where a recorded step started and stopped. `now` is the position after the latest step."""
        for first, start, size in reversed(self.runs):
            if first <= step:
                start += (step - first) * size
                return start, min(start + size, now)
            now = start
        raise ConfigError(
            f"Step {step} lies before what this state remembers: it keeps the last {_REMEMBERED_RUNS} changes of the "
            "batch size, and none from before a seek. Use an earlier checkpoint."
        )
