"""Finds the data state in any framework's checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from samestep.errors import StateError
from samestep.hooks.framework import Framework, frameworks
from samestep.hooks.resume import Checkpoint, read_state_file
from samestep.state.envelope import unseal
from samestep.state.loader import LoaderState
from samestep.state.prepared import KIND


def find_checkpoints(name: str) -> tuple[Framework | None, list[Checkpoint]]:
    """The framework that built the loaders, if any did, and the checkpoint of each loader.

    `name` is a checkpoint's folder or file, the folder that a framework would resume from, or a JSON state file.
    """
    path, installed = Path(name), list(frameworks().values())
    if not path.exists():
        raise StateError(f"There is no checkpoint at {path}: it does not exist.")
    if not path.is_dir():
        if any(path.name in framework.state_files for framework in installed):
            path = path.parent
        elif not (installed := [framework for framework in installed if framework.checkpoint_suffix == path.suffix]):
            try:
                return None, [Checkpoint(path, read_state_file(path))]
            except StateError as error:
                raise StateError(f"Expected a JSON state. For a checkpoint, pass its folder. {error}") from None
    for framework in installed:
        if found := framework.find_checkpoints(path):
            return framework if framework.builds_loader else None, found
    if inside := [each for each in checkpoints_in(path) if each.state and each.path.is_file()]:
        # Accelerate and Lightning do not mark their latest checkpoint.
        latest = max(inside, key=_steps_done)
        return None, [latest]
    raise StateError(
        f"{path} is not a checkpoint of any of {', '.join(sorted(each.title for each in installed))}. Pass the "
        "folder that the job saves to, one checkpoint's folder or file, or a JSON file with loader.state_dict()."
    )


def checkpoints_in(folder: Path) -> Iterator[Checkpoint]:
    """Those with one loader that lie right in a folder. Damaged ones are left out."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        with suppress(StateError, OSError):
            if path.is_dir() or any(path.suffix == each.checkpoint_suffix for each in frameworks().values()):
                asked = (each for each in frameworks().values() if path.is_dir() or each.checkpoint_suffix)
                found = next(filter(None, (each.find_checkpoints(path) for each in asked)), [])
                # A folder of runs is no folder of checkpoints.
                if len(found) == 1 and (found[0].path == path or found[0].path.is_file()):
                    yield found[0]


def find_checkpoint(name: str) -> tuple[Framework | None, Checkpoint]:
    """The same for a job with one loader."""
    framework, found = find_checkpoints(name)
    if len(found) > 1:
        raise StateError(
            f"{name} holds the states of {len(found)} loaders, which `samestep state` shows. Pass the file of the one "
            "that trains, or a JSON file with its state_dict()."
        )
    return framework, found[0]


def loader_state(checkpoint: Checkpoint) -> tuple[LoaderState, int]:
    """The content of a `Loader`'s state, and the steps that the framework had done."""
    state = checkpoint.required_state()
    if state.get("kind") == KIND:
        raise StateError(
            f"The state in {checkpoint.path} comes from samestep.prepare, whose order is that of the script's own "
            "sampler. Only `samestep state` can read it without the script."
        )
    saved = unseal(state, "Loader", LoaderState)
    return saved, saved.step if checkpoint.step is None else checkpoint.step


def _steps_done(checkpoint: Checkpoint) -> int:
    step = checkpoint.step or checkpoint.required_state().get("step")
    return step if isinstance(step, int) else 0


def steps_done_at(saved: LoaderState, steps_done: int, position: int) -> int | None:
    """The framework's count of steps at a past position between two steps. None if the state no longer knows it."""
    for step, start, size in reversed(saved.steps):
        if start <= position:
            return steps_done - saved.step + step - (start - position) // size
    return None
