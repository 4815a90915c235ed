"""Finds the data state in any framework's checkpoint."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.deepspeed import saved as deepspeed
from samestep.errors import StateError
from samestep.state.envelope import MAX_STATE_BYTES, parse, unseal
from samestep.state.loader import LoaderState
from samestep.transformers import saved as trainer


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    framework: str | None
    """None for a state that the script saved, itself or through Accelerate."""
    state: dict[str, Any] | None
    """None if the checkpoint was saved without samestep."""
    step: int | None = None
    """The framework's count. It is ahead of the loader's if the data was once started afresh or by position."""
    engine: deepspeed.Saved | None = None

    def required_state(self) -> dict[str, Any]:
        if self.state is None:
            raise StateError(
                f"The checkpoint {self.path} holds no data state: it was saved without samestep, or not to the end. "
                'To resume from it, say where the data starts with "start_position" in the config.'
            )
        return self.state

    @cached_property
    def loader(self) -> LoaderState:
        """The content of a `Loader`'s state."""
        state = self.required_state()
        if isinstance(state, dict) and state.get("kind") == "prepare":
            raise StateError(
                f"The state in {self.path} comes from samestep.prepare, whose order is that of the script's own "
                "sampler. Only `samestep state` can read it without the script."
            )
        return unseal(state, "Loader", LoaderState)

    @property
    def steps_done(self) -> int:
        return self.loader.step if self.step is None else self.step


def find_checkpoint(name: str) -> Checkpoint:
    """The checkpoint of a job with one loader."""
    found = find_checkpoints(name)
    if len(found) > 1:
        names = ", ".join(each.path.name for each in found)
        raise StateError(
            f"{found[0].path.parent} holds the states of several loaders: {names}. Pass the file of the one that "
            "trains; `samestep state` shows them all."
        )
    return found[0]


def find_checkpoints(name: str) -> list[Checkpoint]:
    """The checkpoint in a folder, the one that a framework would resume from below it, or a JSON state file.

    Accelerate's folder gives one for each loader.
    """
    path = Path(name)
    if not path.exists():
        raise StateError(f"There is no checkpoint at {path}: it does not exist.")
    if not path.is_dir() and path.name not in (trainer.FILE, "samestep.json"):
        return [_file(path)]
    folder = path if path.is_dir() else path.parent
    # Trainer and Accelerate come first: under DeepSpeed their folders hold an engine's checkpoint too.
    if found := _trainer(folder):
        return [found]
    if loaders := _accelerate(folder):
        return loaders
    if found := _deepspeed(folder) or _megatron(folder):
        return [found]
    raise StateError(
        f"{folder} is not a checkpoint of DeepSpeed, Megatron, Trainer or Accelerate. Pass the folder that the job "
        "saves to, one checkpoint's folder, or a JSON file with loader.state_dict()."
    )


def _file(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            state = parse(file.read(MAX_STATE_BYTES + 1))
    except (OSError, StateError) as error:
        raise StateError(f"Cannot read {path} as a JSON state. For a checkpoint, pass its folder. {error}") from None
    return Checkpoint(path, None, state)


def _trainer(folder: Path) -> Checkpoint | None:
    found = trainer.find_folder(folder)
    if found == folder and not (folder / trainer.FILE).exists():
        return None
    step, saved = trainer.read_checkpoint(found)
    return Checkpoint(found, "trainer", saved.loader if saved else None, step)


def _accelerate(folder: Path) -> list[Checkpoint]:
    files = [each for each in folder.glob("samestep_*.json") if re.fullmatch(r"samestep_\d+\.json", each.name)]
    return [_file(file) for file in sorted(files, key=lambda file: (len(file.name), file.name))]


def _deepspeed(folder: Path) -> Checkpoint | None:
    folder = deepspeed.find_folder(folder)
    if deepspeed.model_file(folder) is None:
        return None
    if saved := deepspeed.read_saved(folder):
        return Checkpoint(folder, "deepspeed", saved.loader, saved.global_steps, saved)
    return Checkpoint(folder, "deepspeed", None)


def _megatron(folder: Path) -> Checkpoint | None:
    from samestep.megatron import saved as megatron  # Its package imports torch.

    folder = megatron.find_folder(folder)
    state, iteration = megatron.read_state(folder), re.fullmatch(r"iter_(\d+)", folder.resolve().name)
    if not folder.is_dir() or not (state or iteration or folder.name == "release"):
        return None
    return Checkpoint(folder, "megatron", state, int(iteration[1]) if iteration else None)
