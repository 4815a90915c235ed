"""Refuses a learning-rate schedule that was sized from `len(loader)` before `accelerator.prepare`.

Accelerate runs a schedule once per rank, because it expects the length of a DataLoader that is not yet split.
"""

from collections.abc import Iterator
from typing import Any

from accelerate.utils import DeepSpeedSchedulerWrapper

from samestep.accelerate import internals
from samestep.errors import ConfigError


class ScheduleGuard:
    """Build it before the scheduler is prepared, if possible: a total that was "auto" then looks like any other."""

    def __init__(self, accelerator: Any) -> None:
        plugin = accelerator.state.deepspeed_plugin
        total = plugin and plugin.get_value("scheduler.params.total_num_steps")
        self._auto_total = total == "auto" or bool(total and internals.schedulers(accelerator))
        self._accelerator = accelerator

    def watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator = self._accelerator
        schedules = [each.scheduler for each in internals.schedulers(accelerator) if self._is_divided(each)]
        steps = list(map(steps_done, schedules))
        for batch in batches:
            # A schedule that moves only between epochs does not depend on the length.
            if steps != list(map(steps_done, schedules)):
                raise ConfigError(
                    "len(loader) was taken before accelerator.prepare(), and a samestep loader's length is already "
                    f"this rank's. Accelerate runs a schedule {accelerator.num_processes} times as fast, so one that "
                    "is sized from that length would end too soon. Prepare the loader first, and multiply the "
                    "schedule's steps by accelerator.num_processes. Or, for a torch scheduler, pass "
                    "step_scheduler_with_optimizer=False to Accelerator(), and step it when sync_gradients is true."
                )
            yield batch

    def _is_divided(self, scheduler: Any) -> bool:
        # DeepSpeed steps its own schedule once per step, but Accelerate divides the total that it fills in for "auto".
        return self._auto_total if isinstance(scheduler, DeepSpeedSchedulerWrapper) else scheduler.step_with_optimizer


def steps_done(scheduler: Any) -> int:
    """How often a scheduler of torch's or of DeepSpeed's has stepped."""
    return int(getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0)))
