"""Keeps a Trainer's steps, epochs and checkpoints in line with its loader."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.hooks.resume import resume
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.loader.losses import Origins
from samestep.transformers.framework import FRAMEWORK
from samestep.transformers.saved import KEY, TrainerRecord, read_checkpoint


@dataclass
class _Endless:
    """One epoch after the other, with what callbacks commonly ask of their `train_dataloader`."""

    batches: Iterator[Any]
    batches_per_pass: int
    dataset: Any

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self.batches_per_pass:
            raise TypeError("A stream or packed data has a length only if max_steps is not set, and a mix has none.")
        return self.batches_per_pass


class Progress(TrainerCallback):  # type: ignore[misc]
    """One call of `train()`.

    Trainer finds its place in the data by dividing the step by a fixed epoch length. So it gets an endless iterator
    instead, and is told by this callback when an epoch ends. Data that had to be counted can have passes of unequal
    size. The count then sizes the learning-rate schedule, and the passes themselves end training.
    """

    def __init__(self, loader: BaseLoader, grad_accum_steps: int, dataset: Any) -> None:
        """`dataset` is the script's data, if that is what the loader reads."""
        rows = len(dataset) if not isinstance(dataset, BaseLoader) and has_length(dataset) else None
        self.loader, self.rows = loader, rows
        self.first_step, self._first_epochs, self._batches = 0, 0.0, 0
        self._earlier_epochs, self._is_afresh, self._count_is_saved = 0.0, False, False
        self._ends_at: tuple[float, bool] | None = None
        """For counted data: the passes after which training ends, and whether their steps are rounded down."""
        self.origins: deque[Origins] = deque()
        """In a mix: those of the step's batches that are not trained on yet. Trainer reads a whole step ahead."""
        batches_per_pass = 0.0
        if loader.joins_passes:
            loader.change_settings(**FRAMEWORK.overrides)
            self.rows = loader.samples_per_pass or (None if loader.pack else rows)
            batches_per_pass = (self.rows or 0) / loader.total_batch_size
        else:
            loader.configure(grad_accum_steps=1)
            with suppress(TypeError):
                batches_per_pass = len(loader)
        loader.configure(grad_accum_steps=grad_accum_steps)
        self._epochs_per_step = grad_accum_steps / batches_per_pass if batches_per_pass else 0.0
        self.train_dataloader = _Endless(self._count_batches(), math.ceil(batches_per_pass), dataset)

    def resume(self, folder: Path, ignore_data_skip: bool, config: Config) -> None:
        """Go on from a checkpoint. With `ignore_data_skip`, its data state is not used."""
        checkpoint, saved = read_checkpoint(folder)
        step, start_position = checkpoint.step or 0, config.start_position
        afresh = ignore_data_skip or checkpoint.is_at(config.afresh_at_step)
        if ignore_data_skip:
            checkpoint, start_position = replace(checkpoint, state=None), start_position or 0
        advice = (
            f"It goes in the samestep config, and {step} times that run's global batch size keeps the count of epochs. "
            f"Shuffled data comes in another order. {checkpoint.how_to_start_afresh}"
        )
        resume(self.loader, checkpoint, start_position, config.afresh_at_step, if_missing=advice)
        self.first_step, self._first_epochs = step, saved.epochs if saved else step * self._epochs_per_step
        if saved and not afresh and self.loader.samples_per_pass:
            # If a revision has added rows, the samples so far make up less of the pass than they did.
            change = self.loader.fractional_epoch - saved.loader["sources"][0]["passes"]
            self._first_epochs = max(saved.epochs + change, 0.0)
        self._earlier_epochs, self._is_afresh = saved.earlier_epochs if saved else 0.0, afresh
        self._count_is_saved = bool(saved and not afresh and self._counted)

    def max_steps(self, args: Any, drop_last: bool) -> int:
        """The steps of the schedule. A resume with another batch size trains for as many epochs."""
        if args.max_steps <= 0 and not self._epochs_per_step:
            if not isinstance(self.loader, Loader):
                raise ConfigError("num_train_epochs needs a length, and this DataLoader has none. Set max_steps.")
            self.loader.count()
        if loader := self._counted:
            self._follow_count(loader, args.num_train_epochs)
        if args.max_steps > 0:
            return int(args.max_steps)
        if loader:
            self._ends_at = args.num_train_epochs - self._earlier_epochs, drop_last
        left = round(max(0.0, args.num_train_epochs - self._first_epochs) / self._epochs_per_step, 6)
        return max(1, self.first_step + int(math.floor(left) if drop_last else math.ceil(left)))

    def last_step(self, step: int, max_steps: int) -> int:
        """The step at which training ends, as seen after `step`."""
        if not (self._ends_at and (loader := self._counted)):
            return max_steps
        passes, drop_last = self._ends_at
        samples, end_is_known = loader.samples_until(passes)
        left = round(samples / loader.global_batch_size, 6)
        # A pass that is longer than the counted one must not be cut short.
        return max(1, step + (math.floor(left) if drop_last and (end_is_known or passes % 1) else math.ceil(left)))

    @property
    def _counted(self) -> Loader | None:
        return self.loader if isinstance(self.loader, Loader) and self.loader.counted else None

    def _follow_count(self, loader: Loader, epochs: float) -> None:
        assert loader.counted
        self.rows, self._epochs_per_step = loader.count(), loader.global_batch_size / loader.counted
        self.train_dataloader.batches_per_pass = math.ceil(loader.counted / loader.total_batch_size)
        if self._count_is_saved:
            return
        if self._is_afresh:
            done = self._first_epochs or self.first_step * self._epochs_per_step
            self._earlier_epochs = done - loader.fractional_epoch
        left = loader.samples_until(epochs - self._earlier_epochs)[0] / loader.counted
        self._first_epochs = max(epochs - left if left else self._earlier_epochs + loader.fractional_epoch, 0.0)

    def _count_batches(self) -> Iterator[Any]:
        while True:
            for batch in self.loader:
                self._batches += 1
                if isinstance(self.loader, Loader) and len(self.loader.source_names) > 1:
                    self.origins.append(self.loader.origins)
                yield batch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._epochs_per_step:
            state.num_train_epochs = math.ceil(
                args.num_train_epochs if args.max_steps <= 0 else self._epochs(state.max_steps)
            )
        self._note(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        taken, self._batches = self._batches, 0
        self.origins.clear()
        if taken != args.gradient_accumulation_steps:
            raise ConfigError(
                f"{taken} batches were taken for a step of {args.gradient_accumulation_steps}, so some are never "
                "trained on. A callback must not iterate train_dataloader; use trainer.get_train_dataloader()."
            )
        before = self._finished_epochs
        self._note(state)
        control.should_epoch_stop |= self._finished_epochs > before

    def _note(self, state: Any) -> None:
        epochs, state.max_steps = self._epochs(state.global_step), self.last_step(state.global_step, state.max_steps)
        if self.loader.joins_passes:
            state.epoch = self.loader.fractional_epoch
            if self.rows and self.loader.samples_per_pass is None and not self._counted:
                state.epoch = self.loader.position / self.rows  # The loader does not ask a stream for its length.
            self._finished_epochs = int(state.epoch)
        else:
            state.epoch, self._finished_epochs = round(epochs, 9) or float(self.loader.epoch), self.loader.epoch
        # Taken now and not when saving: on SIGTERM, Trainer saves this step after it has read the next one's batches.
        done = {"global_step": state.global_step, "epochs": epochs, "earlier_epochs": self._earlier_epochs}
        saved = TrainerRecord(**done, loader=self.loader.state_dict())
        state.stateful_callbacks[KEY] = dict(saved)

    def _epochs(self, step: int) -> float:
        return self._first_epochs + (step - self.first_step) * self._epochs_per_step
