"""Finds the data state in any framework's checkpoint."""

from pathlib import Path

from samestep.errors import StateError
from samestep.hooks.framework import Framework, frameworks
from samestep.hooks.resume import Checkpoint, read_state_file
from samestep.state.envelope import unseal
from samestep.state.loader import LoaderState


def find_checkpoints(name: str) -> tuple[Framework | None, list[Checkpoint]]:
    """The framework that built the loaders, if any did, and the checkpoint of each loader.

    `name` is a checkpoint's folder, the folder that a framework would resume from, or a JSON state file.
    """
    path, installed = Path(name), frameworks().values()
    if not path.exists():
        raise StateError(f"There is no checkpoint at {path}: it does not exist.")
    if not path.is_dir() and not any(path.name in framework.state_files for framework in installed):
        try:
            return None, [Checkpoint(path, read_state_file(path))]
        except StateError as error:
            raise StateError(f"Expected a JSON state. For a checkpoint, pass its folder. {error}") from None
    folder = path if path.is_dir() else path.parent
    for framework in installed:
        if found := framework.find_checkpoints(folder):
            return framework if framework.builds_loader else None, found
    raise StateError(
        f"{folder} is not a checkpoint of any of {', '.join(sorted(each.title for each in installed))}. Pass the "
        "folder that the job saves to, one checkpoint's folder, or a JSON file with loader.state_dict()."
    )


def find_checkpoint(name: str) -> tuple[Framework | None, Checkpoint]:
    """The same for a job with one loader."""
    framework, found = find_checkpoints(name)
    if len(found) > 1:
        names = ", ".join(each.path.name for each in found)
        raise StateError(
            f"{found[0].path.parent} holds the states of several loaders: {names}. Pass the file of the one that "
            "trains; `samestep state` shows them all."
        )
    return framework, found[0]


def loader_state(checkpoint: Checkpoint) -> tuple[LoaderState, int]:
    """The content of a `Loader`'s state, and the steps that the framework had done."""
    state = checkpoint.required_state()
    if state.get("kind") == "prepare":
        raise StateError(
            f"The state in {checkpoint.path} comes from samestep.prepare, whose order is that of the script's own "
            "sampler. Only `samestep state` can read it without the script."
        )
    saved = unseal(state, "Loader", LoaderState)
    return saved, saved.step if checkpoint.step is None else checkpoint.step
