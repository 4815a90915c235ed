"""Keeps Lightning's training loop and a samestep loader at the same place. It uses that loop's private names."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from samestep.errors import StateError
from samestep.lightning.counters import StepStart, for_loading, for_saving
from samestep.lightning.ranks import is_loader

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader


class Training:
    """One for each fit loop. It does nothing to a loop that has no samestep loader."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.has_inner_loader = False
        """True once a samestep loader has been seen inside an iterable of the script's own."""
        self.replaced: BaseLoader | None = None
        """The loader so far, while `train_dataloader()` is asked for a new one."""
        self._lacks_state = False
        self._step: tuple[tuple[int, int], StepStart] | None = None

    @classmethod
    def of(cls, loop: Any) -> "Training":
        if "_samestep" not in vars(loop):
            loop._samestep = cls(loop)
        return loop._samestep  # type: ignore[no-any-return]

    @property
    def loader(self) -> "BaseLoader | None":
        """The loader, if Lightning trains on it and on nothing else."""
        return self._iterables[0] if len(self._iterables) == 1 and is_loader(self._iterables[0]) else None

    # Checkpoints

    def before_batch(self) -> None:
        loop = self.loop
        is_new = not self._step or self._step[0] != self._place
        if is_new and self._is_ours and loop.trainer.lightning_module.automatic_optimization:
            batches = loop.epoch_loop.batch_progress
            start = StepStart(loop._combined_loader._state_dicts(), batches.current.completed, batches.total.completed)
            self._step = self._place, start

    def add_to(self, saved: dict[str, Any]) -> None:
        if self._is_ours:
            unfinished = self._step[1] if self._step and self._step[0] == self._place else None
            ends_epoch = bool(self.loop.epoch_loop._num_ready_batches_reached())
            for_saving(saved, self.loop.trainer.accumulate_grad_batches, unfinished, ends_epoch)

    def fit_counts(self, saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        self._step, self._lacks_state = None, "combined_loader" not in saved.get("state_dict", {})
        return for_loading(saved, self.loop.trainer.accumulate_grad_batches)

    def move_loaders(self) -> bool:
        """Whether it has loaded a checkpoint's states. Lightning drops them if an epoch had just ended."""
        loop, loader = self.loop, self.loader
        states, lacks_state, self._lacks_state = loop._combined_loader_states_to_load, self._lacks_state, False
        if any(isinstance(state, dict) and {"format", "checksum"} <= state.keys() for state in states):
            loop._combined_loader._load_state_dicts(states)
            loop._combined_loader_states_to_load = []
            return True
        if loader and not loader.position:
            if lacks_state and loop.trainer.global_step:
                raise StateError(
                    f"The checkpoint holds no data state for its step {loop.trainer.global_step}: it was saved without "
                    "samestep. To resume from it, call loader.seek(N) in train_dataloader(), with the number of "
                    "samples that were trained on."
                )
            if self.replaced and self.replaced is not loader:
                with suppress(StateError):  # A script that reloads in order to change the data starts that afresh.
                    loader.load_state_dict(self.replaced.state_dict())
        return False

    # Epochs. Lightning asks for the length once, but the samples left over from one pass can give the next a step more.

    def before_epoch(self, loader: "BaseLoader") -> None:
        limit = self.loop.trainer.limit_train_batches
        try:
            length = len(loader)
        except TypeError:
            return
        self.loop._combined_loader.limits = [min(length, limit) if isinstance(limit, int) else int(length * limit)]
        self._set_length(self.loop._combined_loader.limits[0])

    def after_fetch(self, loader: "BaseLoader", fetcher: Any) -> None:
        """The length of a counted stream's epoch is an estimate, so the loader says where it ends."""
        if fetcher.length is None:
            fetcher.done = loader.ends_epoch
        elif loader.ends_epoch or (fetcher.done and self._is_unlimited):
            fetcher.length, fetcher.done = fetcher.fetched + (not loader.ends_epoch), loader.ends_epoch
            self._set_length(fetcher.length)

    def estimated_steps(self, stock: float) -> float:
        loader, trainer = self.loader, self.loop.trainer
        count = getattr(loader, "count", None)
        is_by_epochs = trainer.max_epochs != -1 and math.isfinite(trainer.num_training_batches) and self._is_unlimited
        if not (loader and count and is_by_epochs and loader.drop_last and not loader.repeat):
            return stock
        steps = max(trainer.max_epochs, 1) * count() // loader.total_batch_size // trainer.accumulate_grad_batches
        return int(steps if trainer.max_steps == -1 else min(steps, trainer.max_steps))

    def _set_length(self, batches: int) -> None:
        trainer = self.loop.trainer
        self.loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float) and getattr(trainer, "val_check_batch", None) is not None:
            trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)

    @property
    def _is_unlimited(self) -> bool:
        limit = self.loop.trainer.limit_train_batches
        return isinstance(limit, float) and limit == 1

    @property
    def _iterables(self) -> list[Any]:
        return [] if self.loop._combined_loader is None else list(self.loop._combined_loader.flattened)

    @property
    def _is_ours(self) -> bool:
        return bool(self._iterables) and (self.has_inner_loader or any(map(is_loader, self._iterables)))

    @property
    def _place(self) -> tuple[int, int]:
        return self.loop.trainer.current_epoch, self.loop.trainer.global_step
