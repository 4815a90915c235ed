"""Keeps a loader and an engine at the same optimizer step and the same batch size."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from samestep.deepspeed.looks import Looks
from samestep.deepspeed.modes import Mode
from samestep.errors import BatchSizeNotFoundError, ConfigError, StateError
from samestep.hooks.balancing import require_loss_weight
from samestep.hooks.schedule import batch_size_at
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader

_ASK_EVERY = 100
"""Until a script records losses, the ranks ask each other for them only once in so many steps."""


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route one object's method through `wrapper(method, ...)`. DeepSpeed has no plugin hook."""
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, method), method))


class Steps:
    """Follows an engine's optimizer steps."""

    state: dict[str, Any] | None
    """The loader's state at the last optimizer step. A checkpoint holds no gradients, so later batches do not count.

    None if that step ended inside a batch that Ulysses had gathered.
    """

    def __init__(self, engine: Any, loader: BaseLoader, mode: Mode, schedule: Mapping[int, int] | None) -> None:
        self.engine, self.loader, self.mode, self.schedule = engine, loader, mode, schedule
        self.started = False
        self.first_batch_size = self.batch_size
        self._sizes = self._engine_sizes()
        self._set_train_batch_size = engine.set_train_batch_size
        self._calls, self._stale_gradients, self._monitored_steps = 0, False, 0
        self._looks = loader.around = Looks()
        self._restart()
        wrap(engine, "train_batch" if mode.pipeline else "step", self._step)
        wrap(engine, "set_train_batch_size", self._resize)
        wrap(engine, "set_train_micro_batch_size", self._resize)
        for name in ("load_state_dict", "seek"):
            # A strong reference would let the loader keep a discarded engine's GPU memory alive.
            wrap(loader, name, functools.partial(_then_call, weakref.WeakMethod(self._restart)))

    @property
    def batch_size(self) -> int:
        """Samples per optimizer step. The engine's own `train_batch_size()` is too large under AutoTP."""
        micro_batch_size, grad_accum_steps = self._engine_sizes()
        return micro_batch_size * grad_accum_steps * self.mode.topology.size // self.mode.micro_steps_per_batch

    def set_batch_size(self, size: int, origin: str) -> None:
        """Reach a global batch size by changing the accumulation steps."""
        if size != self.batch_size:
            self._require_divisible(size, origin)
            self._set_train_batch_size(size)
            self._follow_sizes()

    def state_to_save(self) -> dict[str, Any] | None:
        """`state`, or the loader's present state if the script only lists batches and has never trained."""
        untrained = self._fresh and not self._calls and self._looks.listing
        return self.loader.state_dict() if untrained else self.state

    def note_load(self) -> None:
        """DeepSpeed keeps an unfinished step's gradients when it loads a checkpoint."""
        self._stale_gradients = self._calls > 0

    def _step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        if self._stale_gradients:
            raise StateError(
                "load_checkpoint() was called in the middle of a step. DeepSpeed keeps that step's gradients, so this "
                "one would mix samples from before and after the load. Finish the step first, or build a new engine."
            )
        if self._fresh and not self._calls:
            self._check_schedule()
        if self.mode.must_iterate:
            require_loss_weight(self.loader, "engine.backward")
        self.started = True
        steps, samples = engine.global_steps, engine.global_samples
        result = method(*args, **kwargs)
        self._calls += 1
        self._looks.stepped(self.loader)
        if engine.global_steps != steps:
            # Not every loop calls step() once per micro-batch, but the engine's sample count covers those that don't.
            counted = (engine.global_samples - samples) * self._sizes[1] // engine.train_batch_size()
            self._micro_steps += max(self._calls, int(counted))
            self._calls = 0
            self._end_step()
        return result

    def _end_step(self) -> None:
        if self._micro_steps % self.mode.micro_steps_per_batch:
            self.state = None
        else:
            if self.mode.must_iterate:
                self._check_batches()
            if self.schedule:
                self._follow_schedule(self.mode.from_first_rank(self.loader.position))
            self._mark(fresh=False)
        if self.engine.monitor.enabled:
            self._monitor()

    def _monitor(self) -> None:
        loader, losses = self.loader, {}
        if isinstance(loader, Loader) and self.mode.must_iterate and not self.mode.pipeline:
            if loader.source_losses.is_in_use or not self._monitored_steps % _ASK_EVERY:
                losses = loader.source_losses.collect(loader.exchange)
            self._monitored_steps += 1
        if self.engine.global_rank == 0:
            stats = loader.stats() | {f"{name}/loss": loss for name, loss in losses.items()}
            samples = self.engine.global_samples
            self.engine.monitor.write_events([(f"Train/Data/{name}", value, samples) for name, value in stats.items()])

    def _check_batches(self) -> None:
        taken = self.loader.position - self._position
        if not taken and self.loader.state_dict() == self.state:
            raise ConfigError(
                f"Step {self.engine.global_steps} trained without a batch from samestep's loader, so no checkpoint "
                "could resume its data. Iterate the loader that initialize() returns (pass your own DataLoader as "
                'training_data), or remove the "samestep" section.'
            )
        batches = self._micro_steps // self.mode.micro_steps_per_batch
        if self._looks.put_back and self._looks.batches < batches:
            raise ConfigError(
                f"Step {self.engine.global_steps} trained on {batches} batches, of which {self._looks.batches} were "
                "new: an iterator starts with the batches that no engine.step() has followed. Call iter(loader) once."
            )
        try:
            unit, trained = "samples", self.loader.total_batch_size * batches
        except BatchSizeNotFoundError:
            unit, taken, trained = "batches", self._looks.batches, batches
        # Batches taken before the first step would be lost at every restart, so refuse them. Those that a later step
        # drops are dropped after a resume too.
        if taken > trained and (self._fresh or self._looks.lost_epoch):
            raise ConfigError(
                f"The script took {taken} {unit} from the loader for step {self.engine.global_steps}, which trained "
                f"on {trained}, so a restart would change the data. Do not skip batches after load_checkpoint(), "
                "which has moved the loader already, and leave reading ahead to num_workers. To go through the data "
                "without training, do so under torch.no_grad()."
            )

    def _mark(self, *, fresh: bool) -> None:
        self.state, self._position = self.loader.state_dict(), self.loader.position
        self._micro_steps, self._fresh = 0, fresh
        self._looks.reset()

    def _restart(self) -> None:
        # Early sizes may not suit this rank count. That is no error yet, as a checkpoint may be loaded next.
        if self.schedule and not self._scheduled(self.loader.position) % self._micro_step_size():
            self._follow_schedule(self.loader.position)
        self._mark(fresh=True)

    def _scheduled(self, position: int) -> int:
        return batch_size_at(self.schedule, position, self.first_batch_size)

    def _follow_schedule(self, position: int) -> None:
        self.set_batch_size(self._scheduled(position), '"batch_size_schedule"')

    def _check_schedule(self) -> None:
        for start in self.schedule or ():
            self._require_divisible(self._scheduled(max(start, self._position)), '"batch_size_schedule"')

    def _require_divisible(self, size: int, origin: str) -> None:
        if size % self._micro_step_size():
            raise ConfigError(
                f"The global batch size {size} from {origin} is not a multiple of the micro-batch size "
                f"{self._sizes[0]} times the {self.mode.topology.size} data-parallel ranks. Change one of the three."
            )

    def _micro_step_size(self) -> int:
        return self._sizes[0] * self.mode.topology.size

    def _resize(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self.schedule:
            raise ConfigError(
                f'The script calls {method.__name__}(), but "batch_size_schedule" sets the batch size. Remove one.'
            )
        method(*args, **kwargs)
        self._follow_sizes()
        if not self.started:
            self.first_batch_size = self.batch_size

    def _follow_sizes(self) -> None:
        if (sizes := self._engine_sizes()) != self._sizes:
            micro_batch_size = None if sizes[0] == self._sizes[0] else sizes[0]
            self.loader.configure(micro_batch_size=micro_batch_size, grad_accum_steps=sizes[1])
            self._sizes = sizes
            # The engine ends a step where micro_steps is a multiple of the new count, which would cut this one short.
            self.engine.micro_steps += (self._calls - self.engine.micro_steps) % sizes[1]

    def _engine_sizes(self) -> tuple[int, int]:
        return int(self.engine.train_micro_batch_size_per_gpu()), int(self.engine.gradient_accumulation_steps())


def _then_call(reference: Callable[[], Any], method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    method(*args, **kwargs)
    if (callback := reference()) is not None:
        callback()
