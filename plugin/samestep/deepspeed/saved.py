"""What samestep keeps in a DeepSpeed checkpoint, and how to find it there without DeepSpeed.

It is one JSON text in `client_state`, which DeepSpeed writes into its model state files. So it is atomic with the
checkpoint, and `ds_to_universal` carries it along.
"""

import json
import pickletools
import zipfile
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal

from samestep.errors import StateError
from samestep.hooks.resume import Checkpoint
from samestep.state.envelope import Count, Record, parse, validated

KEY = "samestep_state"
_OPENING = '{"samestep_deepspeed":'


class DeepSpeedRecord(Record):
    """The loader's state at an optimizer step, and what the engine would forget."""

    samestep_deepspeed: Literal[1] = 1
    """The format. It comes first, which lets `read_state` tell this text from the checkpoint's other strings."""
    global_steps: Count
    first_batch_size: Count
    """The global batch size that the job was started with."""
    batch_size: Count
    """The global batch size of the next step."""
    loader: dict[str, Any]


def encode(saved: DeepSpeedRecord) -> str:
    """The text to put into `client_state`."""
    return json.dumps(saved.model_dump(), separators=(",", ":"))


def decode(path: Path, text: Any, step: int | None = None) -> Checkpoint:
    """The checkpoint whose `client_state` held `text`. `step` is the engine's, if it has loaded the checkpoint."""
    if text is None:
        return Checkpoint(path, None, step)
    saved = validated(DeepSpeedRecord, parse(text) if isinstance(text, str) else None, "The checkpoint's data state")
    if step not in (None, saved.global_steps):
        why = f"it was saved without samestep, and carries the stale data state of step {saved.global_steps}"
        return Checkpoint(path, None, step, why)
    return Checkpoint(path, saved.loader, saved.global_steps, batch_sizes=(saved.first_batch_size, saved.batch_size))


def read_state(directory: str | PathLike[str]) -> dict[str, Any] | None:
    """The loader's state in a DeepSpeed checkpoint. None if this is no such checkpoint, or one without a state.

    `directory` holds `latest` or `latest_universal`, or is one tag's folder. Nothing is unpickled.
    """
    return next((found.state for found in find_checkpoints(Path(directory))), None)


def find_checkpoints(directory: Path) -> list[Checkpoint]:
    """The checkpoint in a tag's folder, or the one that `directory` points to."""
    folder = _tag_folder(directory)
    files = folder.glob("*mp_rank_*_model_states.pt")
    file = min((file for file in files if file.name.startswith(("mp_rank_", "zero_pp_rank_"))), default=None)
    if file is None:
        return []
    try:
        text = _find_text(file)
    except Exception as error:  # A damaged zip or pickle can fail in many ways.
        raise StateError(f"Cannot read {file}: {error!r:.200}. Use another checkpoint.") from None
    return [decode(folder, text)]


def _tag_folder(directory: Path) -> Path:
    """The tag's folder that `directory` points to, or else `directory` itself."""
    for pointer in (directory / "latest", directory / "latest_universal"):
        if pointer.is_file():
            try:
                tag = pointer.read_text(encoding="utf-8-sig").strip()
                if tag and (directory / tag).is_dir():
                    return directory / tag
            except (OSError, ValueError) as error:
                raise StateError(f"Cannot follow {pointer}: {error!s:.200}. Pass a tag's folder.") from None
            raise StateError(f"{pointer} names the tag {tag!r:.200}, which does not exist. Pass a tag's folder.")
    return directory


def _find_text(file: Path) -> str | None:
    """Our string among the opcodes of a file from `torch.save`."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(file.open("rb"))
        zipped = stream.read(2) == b"PK"
        stream.seek(0)
        if zipped:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            stream = stack.enter_context(archive.open(name))
        # In torch's older format, three small pickles come before the content.
        values = (value for _ in range(1 if zipped else 4) for _, value, _ in pickletools.genops(stream))
        texts = [value for value in values if isinstance(value, str) and value.startswith(_OPENING)]
        return texts[-1] if texts else None
