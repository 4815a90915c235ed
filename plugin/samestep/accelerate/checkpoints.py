"""Makes `accelerator.save_state` and `accelerator.load_state` carry the states of the accelerator's loaders."""

from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from samestep.accelerate.framework import read_checkpoint, state_file, write_checkpoint
from samestep.accelerate.schedules import steps_done
from samestep.errors import StateError
from samestep.hooks.accelerator import internals
from samestep.hooks.resume import Checkpoint, resume
from samestep.loader.base import BaseLoader

_IS_ARGUMENT = "It is an argument of samestep.accelerate.prepare()."
_FOR_EVALUATION = "For evaluation data, use samestep.accelerate.prepare(accelerator, loader, checkpoint=False)."


@dataclass(eq=False)
class TiedLoader:
    loader: BaseLoader
    late: bool
    """Whether `load_state` seems to have come first, and so has missed this loader."""
    start_position: int | None = None
    afresh_at_step: int | None = None
    steps_before: int = 0
    """Those that were done before the data last started afresh."""

    @property
    def pads(self) -> bool:
        """True of a typical evaluation loader."""
        return not (self.loader.repeat or self.loader.drop_last)


class LoaderStates:
    """One per accelerator."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._just_loaded = accelerator, False
        self.validating: list[TiedLoader] = []
        """The prepared loaders that have validation data."""
        self._carried: list[TiedLoader] = []
        self._unclaimed: dict[int, Checkpoint] = {}
        """By number, the states in the loaded checkpoint whose loaders had not been prepared."""
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def next_is_late(self) -> bool:
        """Whether `load_state` seems to have missed a loader that is prepared now."""
        return len(self._carried) in self._unclaimed or (not self._carried and _has_trained(self._accelerator))

    def carry(self, tied: TiedLoader, wanted: bool) -> None:
        """Put a loader into the checkpoints, or leave it out."""
        if tied.loader.has_validation and tied not in self.validating:
            self.validating.append(tied)
        if wanted != (tied in self._carried):
            (self._carried.append if wanted else self._carried.remove)(tied)

    def before_epoch(self, tied: TiedLoader) -> None:
        """Give a loader that `load_state` has missed its state, or raise."""
        if tied.late and tied in self._carried and not tied.loader.position:
            if (number := self._carried.index(tied)) not in self._unclaimed:
                raise StateError(
                    "The loader was prepared when training was already under way, so a resume would train on the same "
                    "samples again. Prepare it before load_state(), or say where the data starts with start_position= "
                    f"of samestep.accelerate.prepare(). {_FOR_EVALUATION}"
                )
            self._resume(tied, self._unclaimed[number])
            del self._unclaimed[number]
        tied.late = False

    def before_batch(self) -> None:
        if self._just_loaded:
            # The saved count of micro-steps may not fit this accumulation, and a new rank has none.
            self._accelerator.step -= self._accelerator.step % self._accelerator.gradient_accumulation_steps
            self._just_loaded = False

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        if self._carried and not accelerator.sync_gradients:
            raise StateError(
                "save_state() was called in the middle of a step. A resume would lose the samples whose gradients "
                "are still being accumulated. Save only if accelerator.sync_gradients is true."
            )
        if not accelerator.step and any(tied.loader.position for tied in self._carried):
            # load_state() restores this count, which tells a loader that is prepared later that it has missed its
            # state. Accelerate itself uses only its remainder.
            accelerator.step = accelerator.gradient_accumulation_steps
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            for number, tied in enumerate(self._carried):
                write_checkpoint(state_file(folder, number), tied.loader.state_dict(), tied.steps_before)

    def _load(self, models: Any, folder: str) -> None:
        further = takewhile(lambda number: state_file(folder, number).exists(), count(len(self._carried)))
        self._unclaimed = {number: _read(folder, number) for number in further}
        for number, tied in enumerate(self._carried):
            self._resume(tied, _read(folder, number))

    def _resume(self, tied: TiedLoader, checkpoint: Checkpoint) -> None:
        # Test data is often prepared only after the last save, so it may have no state.
        optional = tied.pads and tied is not self._carried[0]
        if checkpoint.state is not None or tied.start_position is not None or not optional:
            resume(
                tied.loader,
                checkpoint,
                tied.start_position,
                tied.afresh_at_step,
                if_missing=f"{_IS_ARGUMENT} {_FOR_EVALUATION}",
                if_refused=f"{_IS_ARGUMENT} {_FOR_EVALUATION}" if tied.pads else _IS_ARGUMENT,
            )
            tied.steps_before = max((checkpoint.step or 0) - tied.loader.step, 0)
        tied.late, self._just_loaded = False, True


def _read(folder: str, number: int) -> Checkpoint:
    if (file := state_file(folder, number)).exists():
        return read_checkpoint(file)
    why = f"it lacks {file.name}, so it was saved without this loader, or not to the end"
    return Checkpoint(Path(folder), None, why_no_state=why)


def _has_trained(accelerator: Any) -> bool:
    if accelerator.state.deepspeed_plugin:
        return any(getattr(engine, "global_steps", 0) for engine in internals.models(accelerator))
    if any(steps_done(each.scheduler) > 0 for each in internals.schedulers(accelerator)):
        return True
    states = (state for optimizer in internals.optimizers(accelerator) for state in optimizer.state.values())
    return bool(accelerator.step) or any(state.get("step") or "momentum_buffer" in state for state in states)
