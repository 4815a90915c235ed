"""What the command line knows about Lightning: a checkpoint is one file, with the training loaders' states in it."""

from pathlib import Path
from typing import Any

from samestep.errors import StateError
from samestep.hooks.framework import Framework
from samestep.hooks.resume import Checkpoint


class LightningFramework(Framework):
    def find_checkpoints(self, file: Path) -> list[Checkpoint]:
        if file.suffix == self.checkpoint_suffix and file.is_dir():
            file /= "meta.pt"  # A sharded checkpoint is a folder, and this holds all but its tensors.
        if not file.is_file():
            return []
        try:
            states = _load(file).get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
            # Without Lightning's step: a loader that pads keeps its own accumulation, so the counts may differ.
            found = [Checkpoint(file, state) for state in states if isinstance(state, dict) and "checksum" in state]
        except Exception as error:  # A damaged zip or pickle can fail in many ways.
            raise StateError(
                f"Cannot read {file} as plain data ({type(error).__name__}): it is damaged, or holds objects that only "
                "their own code can load. Pass another checkpoint, or a JSON file with loader.state_dict()."
            ) from error
        if not found:
            raise StateError(f"{file} holds no data state: no samestep loader has trained it. Pass another checkpoint.")
        return found


class _Unread:
    """Stands in for the script's own classes, as among hyperparameters, so that none is imported or called."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _load(file: Path) -> Any:
    import torch

    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_Unread, name) for name in unknown]):
        return torch.load(file, "cpu", weights_only=True, mmap=True)


FRAMEWORK = LightningFramework("Lightning", checkpoint_suffix=".ckpt", builds_loader=False)
