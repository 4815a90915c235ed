"""Which range of the order a framework's step holds. It needs no data."""

from bisect import bisect_right
from typing import NamedTuple

from samestep.cli.job import Job
from samestep.cli.sizes import batch_sizes
from samestep.errors import ConfigError
from samestep.hooks.schedule import step_range
from samestep.loader.clock import Clock
from samestep.order.skips import Skips


class Step(NamedTuple):
    number: int
    """From 1, as frameworks log it."""
    start: int
    stop: int
    """Positions, which count no skipped sample."""
    recorded: bool
    """True if the checkpoint has recorded the step, and false if it follows from the batch sizes."""


def find_steps(job: Job, numbers: range) -> list[Step]:
    done = job.steps_done
    if job.starts_afresh:
        if numbers.start <= done:
            raise ConfigError(
                f"This config starts the data afresh after step {done}. For step {numbers.start}, pass the config "
                "that was in force then."
            )
    elif job.checkpoint:
        job.checkpoint.required_state()
    elif keys := [key for key in ("start_position", "afresh_at_step") if getattr(job.config, key) is not None]:
        raise ConfigError(
            f'The config has "{keys[0]}", so only a checkpoint can tell which step the data began with. '
            "Pass --checkpoint."
        )
    steps = [_recorded(job, number, done) for number in range(numbers.start, min(numbers.stop, done + 1))]
    if coming := range(max(numbers.start, done + 1), numbers.stop):
        if not (job.setting("repeat") or job.setting("drop_last")):
            raise ConfigError(
                "Without drop_last or repeat, each epoch ends in a padded step, so a step's range is known only "
                f"afterwards. Pass a --checkpoint from step {coming[-1]} or later."
            )
        size, position = batch_sizes(job).global_batch_size, job.saved.step_start if job.saved else 0
        for number in coming:
            held = step_range(job.config.batch_size_schedule, number - 1 - done, size, position)
            steps.append(Step(number, held.start, held.stop, recorded=False))
    return steps


def step_at(job: Job, position: int, last: int) -> int:
    """The step that holds a position, among those that are known up to `last`."""
    saved, first = job.saved, job.steps_done + 1
    if saved and saved.steps:
        first += saved.steps[0][0] - saved.step
    steps = range(first, last + 1)
    return first + bisect_right(steps, position, key=lambda step: find_steps(job, range(step, step + 1))[0].stop)


def skips_of_run(job: Job) -> list[list[int]]:
    """The ranges that the run left out up to the checkpoint, and those of the config that lie after it."""
    if job.saved is None:
        return job.config.skip
    reached = Skips(job.saved.skipped).reached(job.saved.position)
    return [*job.saved.skipped, *(each for each in job.config.skip if each[0] >= reached)]


def _recorded(job: Job, number: int, done: int) -> Step:
    saved = job.saved
    assert saved is not None
    offset = done - saved.step
    first = offset + 1 + (saved.steps[0][0] if saved.steps else saved.step)
    if number < first:
        raise ConfigError(
            f"The checkpoint knows the steps from {first} on, but not step {number}: the data was started afresh or by "
            "position there, or the batch size has changed very often since. Pass an earlier checkpoint."
        )
    clock = Clock(step_start=saved.step_start, runs=tuple(saved.steps))
    return Step(number, *clock.positions_of(number - 1 - offset), recorded=True)
