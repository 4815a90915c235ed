"""Keeps a Trainer's steps, epochs and checkpoints in line with its loader."""

import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from samestep.base import BaseLoader
from samestep.errors import ConfigError, StateError
from samestep.loader import Loader
from samestep.transformers.saved import KEY, Saved, read_checkpoint


class Progress(TrainerCallback):  # type: ignore[misc]
    """One call of `train()`.

    Trainer finds its place in the data by dividing the step by a fixed epoch length. So it gets an endless iterator
    instead, and is told by this callback when an epoch ends.
    """

    def __init__(self, loader: BaseLoader, samples_per_pass: int | None) -> None:
        self.loader, self.samples_per_pass = loader, samples_per_pass
        self.step = self.samples = self._batches = 0
        self._position = loader.position
        self._epochs: int | None = None

    def resume(self, checkpoint: Path, afresh: bool, start_position: int | None) -> None:
        """Go on from a checkpoint. With `afresh`, its data state is not used."""
        self.step, saved = read_checkpoint(checkpoint)
        if saved and not afresh:
            self.loader.load_state_dict(saved.loader)
        elif start_position:
            self.loader.seek(start_position)
        elif start_position is None and not afresh:
            raise StateError(
                f"{checkpoint} holds no data state for its step {self.step}: a Trainer without samestep saved it, and "
                'trained in another order. Say where the data starts with "start_position" in the samestep config '
                f"({self.step} times that run's global batch size keeps the count of epochs), or start it afresh "
                "with ignore_data_skip=True."
            )
        self._position = self.loader.position
        if saved:
            self.samples = saved.samples
        elif isinstance(self.loader, Loader):
            self.samples = start_position or self.step * self.loader.global_batch_size

    def max_steps(self, args: Any, drop_last: bool) -> int:
        """The step at which training ends."""
        if args.max_steps > 0:
            return int(args.max_steps)
        epochs, self._epochs = Fraction(str(args.num_train_epochs)), math.ceil(args.num_train_epochs)
        if not isinstance(self.loader, Loader):
            try:
                return math.ceil(epochs * math.ceil(len(self.loader) / self.loader.grad_accum_steps))
            except TypeError:
                pass
        elif self.samples_per_pass is not None:
            # Counted in samples, so that a resume with another batch size still trains for as many epochs.
            left = max(0, epochs * self.samples_per_pass - self.samples) / self.loader.global_batch_size
            return max(1, self.step + (math.floor(left) if drop_last else math.ceil(left)))
        raise ConfigError(
            "num_train_epochs needs the number of samples, which is not known in advance for a stream, a mix or "
            "packed data. Set max_steps."
        )

    def batches(self) -> Iterator[Any]:
        """One epoch after the other."""
        while True:
            for batch in self.loader:
                self._batches += 1
                yield batch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.num_train_epochs = self._epochs or state.num_train_epochs
        self._note(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        taken, self._batches = self._batches, 0
        if taken != args.gradient_accumulation_steps:
            raise ConfigError(
                f"{taken} batches were taken for a step of {args.gradient_accumulation_steps}, so some are never "
                "trained on. A callback must not iterate train_dataloader; use trainer.get_train_dataloader()."
            )
        self.samples += self.loader.position - self._position
        self._position, before = self.loader.position, int(self._epoch)
        self._note(state)
        control.should_epoch_stop |= int(state.epoch) > before

    def _note(self, state: Any) -> None:
        state.epoch = self._epoch = self._true_epoch()
        # Taken now and not when saving: on SIGTERM, Trainer saves this step after it has read the next one's batches.
        saved = Saved.model_construct(
            global_step=state.global_step, samples=self.samples, loader=self.loader.state_dict()
        )
        state.stateful_callbacks[KEY] = dict(saved)

    def _true_epoch(self) -> float:
        return float(getattr(self.loader, "fractional_epoch", self.loader.epoch))
