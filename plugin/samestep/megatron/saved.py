"""The data state in a Megatron checkpoint: one JSON file in the iteration's folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint, read_bytes, read_state_file
from samestep.state.envelope import Count, Record, seal, unseal

FILE_NAME = "samestep.json"
_KIND = "megatron"
_TRACKER = "latest_checkpointed_iteration.txt"


class MegatronRecord(Record):
    """The loaders' states, and what Megatron had counted when they were taken."""

    consumed_train_samples: Count
    train: dict[str, Any]
    valid: dict[str, Any] | None = None


def iteration_folder(root: Path, iteration: int | None) -> Path:
    """Where Megatron keeps an iteration, or for None the release checkpoint."""
    return root / ("release" if iteration is None else f"iter_{iteration:07d}")


def read_state(directory: str | Path) -> dict[str, Any] | None:
    """The training loader's state in an iteration's folder, or in the latest complete one under `directory`."""
    return next((found.state for found in find_checkpoints(Path(directory))), None)


def find_checkpoints(directory: Path) -> list[Checkpoint]:
    """The checkpoint in an iteration's folder, or the latest complete one under `directory`."""
    folder = find_folder(directory)
    file, iteration = find_file(folder), re.fullmatch(r"iter_(\d+)", folder.resolve().name)
    if not folder.is_dir() or not (file or iteration or folder.name == "release"):
        return []
    return [Checkpoint(folder, read(file).train if file else None, int(iteration[1]) if iteration else None)]


def find_folder(directory: Path) -> Path:
    """The latest complete iteration's folder, if `directory` is one that Megatron saves to. Otherwise itself."""
    if not (tracker := directory / _TRACKER).is_file():
        return directory
    latest = read_bytes(tracker)[:64].strip()
    if latest != b"release" and not latest.isdigit():
        raise StateError(f"{tracker} should hold an iteration, but holds {latest!r}. Name an iteration's folder.")
    return iteration_folder(directory, None if latest == b"release" else int(latest))


def find_file(folder: Path) -> Path | None:
    """The file with the state of an iteration's folder, if there is one."""
    return next((file for file in (_waiting(folder), folder / FILE_NAME) if folder.is_dir() and file.is_file()), None)


def read(file: Path) -> MegatronRecord:
    """The content of an undamaged file."""
    content = read_state_file(file)
    try:
        return unseal(content, _KIND, MegatronRecord)
    except StateError as error:
        raise StateError(f"{file}: {error}") from None


@contextmanager
def written_around(folder: Path, saved: MegatronRecord) -> Iterator[None]:
    """Have the state on disk before Megatron writes its checkpoint, and so before it can call that complete.

    The file waits beside the folder until Megatron has saved. Megatron must make the folder itself: it takes one that
    is not empty for a damaged checkpoint, and for non-persistent ones it would delete the last complete one instead.
    """
    waiting = _waiting(folder)
    partial = waiting.with_suffix(".partial")
    waiting.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("w", encoding="utf-8") as file:
        json.dump(seal(_KIND, saved), file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(waiting)
    (folder / FILE_NAME).unlink(missing_ok=True)  # --verify-integrity would record an earlier save's file.
    yield
    folder.mkdir(exist_ok=True)
    waiting.replace(folder / FILE_NAME)


def _waiting(folder: Path) -> Path:
    folder = folder.resolve()
    return folder.parent / f"samestep-{folder.name}.json"
