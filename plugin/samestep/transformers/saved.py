"""What samestep keeps in a Trainer checkpoint, and how to find it there without transformers.

It is an entry of `stateful_callbacks` in trainer_state.json, which Trainer writes last and needs for any resume.
"""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint
from samestep.state.envelope import Count, Record, validated

KEY = "samestep"
FILE = "trainer_state.json"


class TrainerRecord(Record):
    """The loader's state after an optimizer step."""

    format: Literal[1] = 1
    global_step: Count
    epochs: Annotated[float, Field(ge=0, lt=2**62)]
    """How much of `num_train_epochs` is done, also before the data was started afresh. 0 if it has no length."""
    earlier_epochs: Annotated[float, Field(gt=-(2**62), lt=2**62)] = 0.0
    """What counted data that was started afresh must add to its passes, to get the epochs that are done."""
    loader: dict[str, Any]


def read_checkpoint(folder: Path) -> tuple[Checkpoint, TrainerRecord | None]:
    """A checkpoint, and the record that holds its data state."""
    path = folder / FILE
    try:
        document = json.loads(path.read_bytes())
        step, entry = int(document["global_step"]), (document.get("stateful_callbacks") or {}).get(KEY)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise StateError(
            f"Cannot read {path}: {error!r:.200}. The checkpoint is damaged or was not saved to the end. Use another."
        ) from None
    saved = None if entry is None else validated(TrainerRecord, entry, f"The data state in {path}")
    if saved and saved.global_step == step:  # A stock Trainer carries an earlier step's entry over.
        return Checkpoint(folder, saved.loader, step), saved
    return Checkpoint(folder, None, step, "a Trainer without samestep saved it"), None


def find_checkpoints(directory: Path) -> list[Checkpoint]:
    """The checkpoint in a folder or, in an output folder, the one that `resume_from_checkpoint=True` takes."""
    numbered = [
        (int(match[1]), path)
        for path in directory.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and path.is_dir()
    ]
    if not (numbered or (directory / FILE).exists()):
        return []
    return [read_checkpoint(max(numbered)[1] if numbered else directory)[0]]


def read_state(directory: str | PathLike[str]) -> dict[str, Any] | None:
    """The loader's state in a Trainer's checkpoint or output folder. None if it is neither, or holds no state."""
    return next((found.state for found in find_checkpoints(Path(directory))), None)
