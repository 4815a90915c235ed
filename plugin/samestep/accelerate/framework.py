"""What the hook and the command line know about Accelerate: its checkpoints hold one JSON file per loader."""

import re
from pathlib import Path

from samestep.hooks.framework import Framework
from samestep.hooks.resume import Checkpoint, read_state_file


def state_file(folder: str | Path, number: int) -> Path:
    """Loaders are numbered from 0, in the order in which they were prepared."""
    return Path(folder, f"samestep_{number}.json")


class AccelerateFramework(Framework):
    def find_checkpoints(self, folder: Path) -> list[Checkpoint]:
        files = [each for each in folder.glob("samestep_*.json") if re.fullmatch(r"samestep_\d+\.json", each.name)]
        files.sort(key=lambda file: (len(file.name), file.name))
        return [Checkpoint(file, read_state_file(file)) for file in files]


FRAMEWORK = AccelerateFramework("Accelerate", priority=1, builds_loader=False)  # It may run on DeepSpeed.
