"""What the hook and the command line know about Accelerate: its checkpoints hold one JSON file per loader."""

import json
import re
from pathlib import Path
from typing import Any

from samestep.hooks.framework import Framework
from samestep.hooks.resume import Checkpoint, read_state_file


def state_file(folder: str | Path, number: int) -> Path:
    """Loaders are numbered from 0, in the order in which they were prepared."""
    return Path(folder, f"samestep_{number}.json")


def read_checkpoint(file: Path) -> Checkpoint:
    """Accelerate counts no steps. So the count is the loader's, plus the steps before its data last started afresh."""
    state, earlier = read_state_file(file), _steps_file(file)
    counts = [state.get("step") or 0, read_state_file(earlier).get("steps_before") if earlier.exists() else 0]
    return Checkpoint(file, state, sum(count for count in counts if isinstance(count, int)))


def write_checkpoint(file: Path, state: dict[str, Any], steps_before: int) -> None:
    if steps_before:
        _steps_file(file).write_text(json.dumps({"steps_before": steps_before}))
    else:
        _steps_file(file).unlink(missing_ok=True)
    file.write_text(json.dumps(state))


def _steps_file(file: Path) -> Path:
    return file.with_suffix(".steps.json")


class AccelerateFramework(Framework):
    def find_checkpoints(self, folder: Path) -> list[Checkpoint]:
        files = [each for each in folder.glob("samestep_*.json") if re.fullmatch(r"samestep_\d+\.json", each.name)]
        files.sort(key=lambda file: (len(file.name), file.name))
        return list(map(read_checkpoint, files))


FRAMEWORK = AccelerateFramework(
    "Accelerate",
    priority=1,  # It may run on DeepSpeed.
    builds_loader=False,
    patches={
        "accelerate.accelerator": "samestep.accelerate.patch:replace_loader",
        "accelerate.data_loader": "samestep.accelerate.patch:skip_nothing",
    },
)
