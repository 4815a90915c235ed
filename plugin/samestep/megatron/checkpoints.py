"""Saves the loaders' states with Megatron's checkpoints, and puts the loaders where a checkpoint left them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from samestep.config.model import Config
from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint, resume
from samestep.loader.base import BaseLoader
from samestep.megatron import saved
from samestep.megatron.iterators import BatchIterator, TrainIterator
from samestep.megatron.run import Run, saved_dataloader_type


def why_no_state_fits(run: Run) -> str | None:
    """The setting, if any, under which Megatron's checkpoints are not folders that a file can be added to."""
    if run["non_persistent_ckpt_type"] == "local":
        return "--non-persistent-ckpt-type local"
    remote = [name for name in ("save", "non_persistent_global_ckpt_dir") if "://" in str(run[name])]
    return f"a URL as --{remote[0].replace('_', '-')}" if remote else None


class LoadedCheckpoint:
    """The checkpoint that Megatron has loaded, if any."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._consumed: int = run.counters.consumed_train_samples
        self._folder: Path | None = None
        if self._consumed and run["load"]:
            self._folder = saved.iteration_folder(Path(run["load"]), run.counters.iteration or None)
            if run["non_persistent_ckpt_type"] == "global":
                latest = saved.find_folder(run.checkpoint_root(run["load"], non_persistent=True))
                if latest.name == self._folder.name:
                    self._folder = latest
        self._file = saved.find_file(self._folder) if self._folder else None
        self._saved = saved.read(self._file) if self._file else None

    def place_train(self, loader: BaseLoader, config: Config, *, megatrons_order: bool) -> None:
        """Move the training loader to the next sample. In Megatron's own order, its count is enough for that."""
        in_phase = self._consumed - self._run.samples_before_phase if megatrons_order else self._consumed
        found, start_position, step = self._saved, config.start_position, self._run.counters.iteration
        why = f"it holds no {saved.FILE_NAME}"
        checkpoint = Checkpoint(self._folder or Path(), found.train if found else None, step, why)
        if checkpoint.is_at(config.afresh_at_step):
            return resume(loader, checkpoint, None, config.afresh_at_step)
        if not in_phase:
            return _seek(loader, 0)
        follows_count = megatrons_order and config.afresh_at_step is None and config.revise_at is None
        remedy = f"To go on at Megatron's count regardless, delete {self._file}." if follows_count else ""
        if found and found.consumed_train_samples != self._consumed:
            raise StateError(
                f"The data state is stale: it was saved after {found.consumed_train_samples} samples, but Megatron "
                f"resumes after {self._consumed}. Use another checkpoint. {remedy or checkpoint.how_to_start_afresh}"
            )
        if not found and start_position is None and follows_count:
            self._refuse_cyclic(in_phase)
            start_position = in_phase
        advice = (
            f"It goes in the samestep config: 0 starts the data afresh, {self._consumed} replays it up to Megatron's "
            "count. Or restore that file."
        )
        resume(loader, checkpoint, start_position, if_missing=advice, if_refused=remedy)

    def place_valid(self, loader: BaseLoader) -> None:
        """Move the validation loader to Megatron's count. A saved state saves a stream from replaying up to it."""
        if self._saved and self._saved.valid:
            with suppress(StateError):  # As in Megatron, the validation data may change between runs.
                loader.load_state_dict(self._saved.valid)
        _seek(loader, 0 if self._run["skip_train"] else self._run.counters.consumed_valid_samples)

    def _refuse_cyclic(self, position: int) -> None:
        if self._folder is not None and saved_dataloader_type(self._folder) == "cyclic":
            raise StateError(
                f"{self._folder} was saved with --dataloader-type cyclic, whose order samestep does not follow, so "
                "some samples would come twice and others never. Finish the run without samestep, or accept another "
                f'order with "start_position": {position} in the samestep config.'
            )


def save_with_checkpoints(run: Run, train: TrainIterator, valid: BatchIterator | None) -> None:
    """From now on, each checkpoint that Megatron saves in this process holds these iterators' states.

    Megatron has no hook that runs before a checkpoint counts as complete, so its `save_checkpoint` is wrapped.
    """
    for name in ("checkpointing", "training"):
        module: Any = import_module(f"megatron.training.{name}")
        save = module.save_checkpoint
        module.save_checkpoint = _Saving(save.original if isinstance(save, _Saving) else save, run, train, valid)


class _Saving:
    def __init__(
        self, original: Callable[..., Any], run: Run, train: TrainIterator, valid: BatchIterator | None
    ) -> None:
        self.original, self._run, self._train, self._valid = original, run, train, valid

    def __call__(self, iteration: int, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self.original).bind(iteration, *args, **kwargs).arguments | kwargs
        root = self._run.checkpoint_root(given.get("save") or self._run["save"], bool(given.get("non_persistent_ckpt")))
        content = saved.MegatronRecord(
            consumed_train_samples=self._run.counters.consumed_train_samples,
            train=self._train.state_dict(),
            valid=self._valid.loader.state_dict() if self._valid else None,
        )
        with saved.written_around(saved.iteration_folder(root, None if given.get("release") else iteration), content):
            return self.original(iteration, *args, **kwargs)


def _seek(loader: BaseLoader, position: int) -> None:
    if loader.position != position:
        loader.seek(position)
