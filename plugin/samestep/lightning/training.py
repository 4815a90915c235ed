"""Keeps Lightning's training loop and a samestep loader at the same place. It uses that loop's private names."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from samestep.errors import BatchSizeNotFoundError, ConfigError, StateError
from samestep.lightning.counters import Split, StepStart, convert, for_loading, for_saving
from samestep.lightning.ranks import is_loader

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader

_AFRESH = (
    "To start the data afresh under Lightning, put this into on_load_checkpoint() for that one resume: "
    'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = []'
)


class Training:
    """One for each fit loop. It does nothing to a loop that has no samestep loader."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.has_inner_loader = False
        """True once a samestep loader has been seen inside an iterable of the script's own."""
        self.replaced: BaseLoader | None = None
        """The loader so far, while `train_dataloader()` is asked for a new one."""
        self.accumulation = 1
        """What `accumulate_grad_batches` was when the data was set up."""
        self._lacks_state = self._begins_epoch = False
        self._saved_split: Split | None = None
        self._beginning: tuple[Any, list[dict[str, Any]]] | None = None
        """The loaders of the very first batch, and their states before it."""
        self._hooks: list[Any] = []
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
        loop, trainer = self.loop, self.loop.trainer
        if not self._is_ours or (self._step and self._step[0] == self._place):
            return
        self._require_fixed_accumulation()
        batches = loop.epoch_loop.batch_progress
        start = StepStart(loop._combined_loader._state_dicts(), batches.current.completed, batches.total.completed)
        if not batches.total.completed:
            self._beginning = loop._combined_loader, start.states
        if not trainer.lightning_module.automatic_optimization:
            # global_step does not count the steps of an optimizer that the script has unwrapped.
            for hook in self._hooks:
                hook.remove()
            optimizers = [each for each in trainer.optimizers if hasattr(each, "_optimizer_step_post_hooks")]
            self._hooks = [each.register_step_post_hook(self._after_step) for each in optimizers]
            if not self._hooks:
                return
        self._step = self._place, start

    def add_to(self, saved: dict[str, Any]) -> None:
        if self._is_ours:
            unfinished = self._step[1] if self._step and self._step[0] == self._place else None
            for_saving(saved, self._split, unfinished, bool(self.loop.epoch_loop._num_ready_batches_reached()))

    def fit_counts(self, saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The counts to load, and whether a new epoch begins."""
        self._step, self._lacks_state = None, "combined_loader" not in saved.get("state_dict", {})
        if self._lacks_state and self._beginning:  # Tuner goes back to a checkpoint from before the data was set up.
            self._beginning[0]._load_state_dicts(self._beginning[1])
        saved, self._saved_split, self._begins_epoch = for_loading(saved)
        return saved, self._begins_epoch

    def move_loaders(self) -> bool:
        """Whether it has loaded a checkpoint's states. Lightning drops them if an epoch had just ended."""
        loop, loader, trainer = self.loop, self.loader, self.loop.trainer
        states, lacks_state, self._lacks_state = loop._combined_loader_states_to_load, self._lacks_state, False
        if before := self._saved_split:
            self._saved_split = None
            convert(loop.epoch_loop.batch_progress, before, self._split)
        if any(isinstance(state, dict) and {"format", "checksum"} <= state.keys() for state in states):
            loop._combined_loader_states_to_load, every = [], trainer.reload_dataloaders_every_n_epochs
            if loader and self._begins_epoch and every and trainer.current_epoch % every == 0:
                _take_over(loader, states[0])
                return True
            try:
                loop._combined_loader._load_state_dicts(states)
            except StateError as error:
                error.add_note(_AFRESH)
                raise
            return True
        if loader and not loader.position and lacks_state and trainer.global_step:
            raise StateError(
                f"The checkpoint holds no data state for its step {trainer.global_step}: it was saved without "
                "samestep. To resume from it, call loader.seek(N) in train_dataloader(), with the number of "
                f"samples that were trained on. {_AFRESH}"
            )
        if loader and self.replaced and self.replaced is not loader:
            if not loader.position:
                _take_over(loader, self.replaced.state_dict())
            self.replaced.close()
        return False

    def _after_step(self, *_: Any) -> None:
        self._step = None

    def _require_fixed_accumulation(self) -> None:
        trainer = self.loop.trainer
        is_scheduled = any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks)
        if is_scheduled or self.accumulation != trainer.accumulate_grad_batches:
            raise ConfigError(
                "A callback such as GradientAccumulationScheduler changes accumulate_grad_batches during fit(), so a "
                "resume would train on other steps. Remove it. To change the accumulation, resume from a checkpoint "
                "with another Trainer(accumulate_grad_batches=...)."
            )

    # Epochs. Lightning asks for the length once, but the samples left over from one pass can give the next a step more.

    def before_epoch(self, loader: "BaseLoader") -> None:
        limit = self.loop.trainer.limit_train_batches
        if self.loop.trainer.overfit_batches:
            loader.seek(0)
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

    @property
    def _split(self) -> Split:
        size = 0
        with suppress(BatchSizeNotFoundError):
            size = self.loader.total_batch_size if self.loader else 0
        return Split(self.loop.trainer.accumulate_grad_batches, size)


def _take_over(loader: "BaseLoader", state: dict[str, Any]) -> None:
    """For a reloaded loader. A script that reloads in order to change the data starts that afresh."""
    from samestep.state.envelope import verify

    verify(state)
    with suppress(StateError):
        loader.load_state_dict(state)
