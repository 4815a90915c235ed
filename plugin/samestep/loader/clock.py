"""The one clock of samples, steps and epochs, for `Loader` and for `prepare`."""

from typing import Any, NamedTuple

from samestep.errors import ConfigError
from samestep.order.steps import MicroStep

_REMEMBERED_RUNS = 512


class Clock(NamedTuple):
    """Where a loader stands. It is never changed, only replaced, so no interrupt can find it half moved."""

    position: int = 0
    step: int = 0
    step_start: int = 0
    """The position at which the current step began."""
    handed: int = 0
    """How much of that step is handed out. `Loader` counts samples with their padding, and `prepare` counts batches."""
    epoch: int = 0
    epoch_start: int = 0
    epoch_batches: int = 0
    next_epoch: int | None = None
    """Set while the latest batch is the last of its epoch."""
    latest: MicroStep = MicroStep(0)
    runs: tuple[tuple[int, int, int], ...] = ()
    """The steps so far, as runs of equal steps: the first step, its position, and the samples in each step."""
    place: Any = None
    """Where a foreign order stands, since its position does not tell."""
    taken: int = 0
    """A bit for each sample of the current step that is handed out. 0 if they are handed out in order."""

    def after_batch(self, micro_step: MicroStep, width: int, step_width: int) -> "Clock":
        """The clock after one more batch on every rank. It adds `width` to `handed`, until that is `step_width`."""
        position, handed = self.position + micro_step.samples, self.handed + width
        ends_step = handed >= step_width
        step = (self.step + 1, position, 0) if ends_step else (self.step, self.step_start, handed)
        epoch = self.epoch, self.epoch_start, self.epoch_batches + 1
        plan = micro_step.plan
        taken = plan.taken[micro_step.number] if plan and plan.taken and not ends_step else 0
        return Clock(position, *step, *epoch, self.next_epoch, micro_step, self.runs, self.place, taken)

    @property
    def reached(self) -> int:
        """The position after the last sample that is handed out."""
        return max(self.position, self.step_start + self.taken.bit_length())

    def after_step(self) -> "Clock":
        return self._replace(step=self.step + 1, step_start=self.position, handed=0)

    def in_epoch(self, epoch: int) -> "Clock":
        """The clock with an epoch that begins here."""
        return self._replace(epoch=epoch, epoch_start=self.position, epoch_batches=0, next_epoch=None)

    def after_loop(self) -> "Clock":
        """The clock once the loop is left. States save this one, so that no loop after a resume is empty."""
        return self if self.next_epoch is None else self.in_epoch(self.next_epoch)

    def with_step_size(self, size: int) -> "Clock":
        """The clock with the size of the current step recorded."""
        if self.runs:
            first, start, run_size = self.runs[-1]
            if size == run_size and self.step_start == start + (self.step - first) * size:
                return self
        return self._replace(runs=(*self.runs[1 - _REMEMBERED_RUNS :], (self.step, self.step_start, size)))

    def positions_of(self, step: int) -> tuple[int, int]:
        """Where a finished step started and stopped."""
        end = self.step_start
        for first, start, size in reversed(self.runs):
            if first <= step:
                start += (step - first) * size
                return start, min(start + size, end)
            end = start
        raise ConfigError(
            f"Step {step} lies before what this state remembers: it keeps the last {_REMEMBERED_RUNS} changes of the "
            "batch size, and none from before a seek. Use an earlier checkpoint."
        )
