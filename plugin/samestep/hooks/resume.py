"""Where the data goes on after a checkpoint is loaded.

It starts afresh at the checkpoint of `afresh_at_step`. Otherwise it goes on at the saved state, or at `start_position`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.errors import ConfigError, StateError
from samestep.state.envelope import MAX_STATE_BYTES, parse

if TYPE_CHECKING:
    from samestep.loader.base import BaseLoader


@dataclass(frozen=True)
class Checkpoint:
    """What a framework's checkpoint says about one loader."""

    path: Path
    state: dict[str, Any] | None
    """From `loader.state_dict()`. None if the checkpoint holds none for its step."""
    step: int | None = None
    """The framework's count. It is ahead of the loader's if the data was once started afresh or by position."""
    why_no_state: str = "it was saved without samestep, or not to the end"
    batch_sizes: tuple[int, int] | None = None
    """The global batch size that the job was started with, and that of the next step, if the hook restores it."""

    def required_state(self, advice: str = "") -> dict[str, Any]:
        if self.state is None:
            step = "" if self.step is None else f" for its step {self.step}"
            raise StateError(
                f"{self.path} holds no data state{step}: {self.why_no_state}. To resume from it, say where the data "
                f'starts with "start_position". {advice}'.strip()
            )
        return self.state

    def is_at(self, step: int | None) -> bool:
        return step is not None and step == self.step

    @property
    def how_to_start_afresh(self) -> str:
        line = f'"afresh_at_step": {self.step}'
        return "" if self.step is None else f"A fresh start keeps the optimizer, and needs {line}."

    def resume_point(
        self, start_position: int | None, advice: str = "", afresh_at_step: int | None = None
    ) -> dict[str, Any] | int:
        """The state or the position to go on from. `advice` ends the error if there is neither."""
        if self.is_at(afresh_at_step):
            return 0
        return start_position if self.state is None and start_position is not None else self.required_state(advice)

    def resumed_batch_size(self, started_with: int) -> int | None:
        """The size to go on with. None if the job is started with another size than before, and so means that one."""
        return self.batch_sizes[1] if self.batch_sizes and self.batch_sizes[0] == started_with else None


def resume(
    loader: "BaseLoader",
    checkpoint: Checkpoint,
    start_position: int | None,
    afresh_at_step: int | None = None,
    *,
    if_missing: str = "",
    if_refused: str = "",
) -> None:
    """Move a loader to the resume point. The two texts are the framework's advice, and end the errors."""
    if checkpoint.is_at(afresh_at_step) and loader.revise_at is not None:
        raise ConfigError(
            f"The data starts afresh here, so it will come to position {loader.revise_at} again, where revise_at would "
            "accept changed data. Remove revise_at."
        )
    point = checkpoint.resume_point(start_position, if_missing, afresh_at_step)
    if not isinstance(point, int):
        try:
            loader.load_state_dict(point)
        except StateError as error:
            sentences = f"{checkpoint.path}: {error}", checkpoint.how_to_start_afresh, if_refused
            raise StateError(" ".join(filter(None, sentences))) from None
    elif point or loader.position:
        loader.seek(point)


def read_bytes(path: Path) -> bytes:
    """A small file of a checkpoint. Of one that is too large for a state, just enough is read to tell."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_STATE_BYTES + 1)
    except OSError as error:
        raise StateError(f"Cannot read {path}: {error}") from None


def read_state_file(path: Path) -> dict[str, Any]:
    """The object in a JSON file that holds a state."""
    text = read_bytes(path)
    try:
        if not isinstance(state := parse(text), dict):
            raise StateError("The state is damaged: it is not a JSON object. Use another checkpoint.")
    except StateError as error:
        raise StateError(f"{path}: {error}") from None
    return state
