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
from samestep.state.envelope import Count, Record, validated

KEY = "samestep"
FILE = "trainer_state.json"


class Saved(Record):
    """The loader's state after an optimizer step."""

    format: Literal[1] = 1
    global_step: Count
    epochs: Annotated[float, Field(ge=0, lt=2**62)]
    """How much of `num_train_epochs` is done, also before the data was started afresh. 0 if it has no length."""
    loader: dict[str, Any]


def read_checkpoint(folder: Path) -> tuple[int, Saved | None]:
    """A checkpoint's step and data state. A state that a stock Trainer carried over from an earlier step is none."""
    path = folder / FILE
    try:
        document = json.loads(path.read_bytes())
        step, entry = int(document["global_step"]), (document.get("stateful_callbacks") or {}).get(KEY)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise StateError(
            f"Cannot read {path}: {error!r:.200}. The checkpoint is damaged or was not saved to the end. Use another."
        ) from None
    saved = None if entry is None else validated(Saved, entry, f"The data state in {path}")
    return step, saved if saved and saved.global_step == step else None


def find_folder(directory: Path) -> Path:
    """In an output folder, the checkpoint that `resume_from_checkpoint=True` takes. Any other folder is its own."""
    checkpoints = [
        (int(match[1]), path)
        for path in directory.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and path.is_dir()
    ]
    return max(checkpoints)[1] if checkpoints else directory


def read_state(directory: str | PathLike[str]) -> dict[str, Any] | None:
    """The loader's state in a Trainer's checkpoint or output folder. None if it is neither, or holds no state."""
    folder = find_folder(Path(directory))
    if folder == Path(directory) and not (folder / FILE).exists():
        return None
    saved = read_checkpoint(folder)[1]
    return saved.loader if saved else None
