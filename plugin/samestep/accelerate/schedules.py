"""Stops a run whose learning-rate schedule was sized from `len(loader)` before `accelerator.prepare`.

Accelerate steps a schedule once per rank, because it expects the length of a DataLoader that is not yet split. A
samestep loader's length is this rank's, so such a schedule ends too soon. An early `len()` proves nothing, as it may
only count epochs, and no object knows how long the script will train. So the proof is a step after the schedule's end.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper  # accelerate.utils has it only beside DeepSpeed.
from torch.optim.lr_scheduler import CyclicLR
from torch.optim.optimizer import register_optimizer_step_post_hook

from samestep.errors import ConfigError
from samestep.hooks.accelerator import internals


class ScheduleGuard:
    """Build it before the scheduler is prepared, if possible: a total that was "auto" then looks like any other."""

    def __init__(self, accelerator: Any, length: int) -> None:
        plugin = accelerator.state.deepspeed_plugin
        total = plugin and plugin.get_value("scheduler.params.total_num_steps")
        self._auto_total = total == "auto" or bool(total and internals.schedulers(accelerator))
        self._accelerator, self._length, self._trained = accelerator, length, False
        self._recent: dict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=5))
        """For each scheduler, its place and its rate after the latest optimizer steps."""

    def watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        ranks = self._accelerator.num_processes
        with register_optimizer_step_post_hook(self._note_step):
            for batch in batches:
                for number, prepared in enumerate(internals.schedulers(self._accelerator)):
                    if not isinstance(prepared, DeepSpeedSchedulerWrapper):
                        if prepared.step_with_optimizer and not isinstance(prepared.scheduler, CyclicLR):
                            self._check(self._recent[number], prepared.scheduler, 1)
                    elif self._auto_total:  # DeepSpeed steps it once, but Accelerate has divided its total.
                        self._check(self._recent[number], prepared.scheduler, ranks)
                self._trained = False
                yield batch

    def _note_step(self, *_: Any) -> None:
        self._trained = True

    def _check(self, recent: deque[tuple[int, float]], schedule: Any, scale: int) -> None:
        place, ranks = steps_done(schedule) * scale, self._accelerator.num_processes
        # Accelerate stops stepping OneCycleLR at its end, so only the optimizer shows a further step.
        held_at_end = self._trained and place >= getattr(schedule, "total_steps", place + 1)
        if recent and place == recent[-1][0] and not held_at_end:
            return
        if recent and not 0 <= place - recent[-1][0] <= ranks:
            recent.clear()
        recent.append((place, max(float(group["lr"]) for group in schedule.optimizer.param_groups)))
        if len(recent) < 5:
            return
        (_, first), (_, second), (end, lowest), (_, after), _ = recent  # No step has used the newest rate yet.
        # A steady fall has ended, and not in a restart. Past its end a cosine rises again, slowly.
        if first > second > lowest and lowest <= after <= first and self._is_whole_epochs(end):
            raise ConfigError(
                "The learning-rate schedule has ended, but training goes on. len(loader) was taken before "
                "accelerator.prepare(), and a samestep loader's length is already this rank's. Accelerate runs a "
                f"schedule {ranks} times as fast, so one that is sized from that length ends too soon. Prepare the "
                "loader first, and multiply the schedule's steps by accelerator.num_processes. Or, for a torch "
                "scheduler, pass step_scheduler_with_optimizer=False to Accelerator(), and step it when "
                "sync_gradients is true."
            )

    def _is_whole_epochs(self, steps: int) -> bool:
        """Whether a script could get about this total from the length, however it rounds."""
        accumulation, slack = self._accelerator.gradient_accumulation_steps, 2 * self._accelerator.num_processes
        fewest, most = self._length // accumulation, max(1, -(-self._length // accumulation))
        epochs = max(1, -(-(steps - slack) // most))
        return bool(epochs * fewest <= steps + slack)


def steps_done(scheduler: Any) -> int:
    """How often a scheduler of torch's or of DeepSpeed's has stepped."""
    return int(getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0)))
