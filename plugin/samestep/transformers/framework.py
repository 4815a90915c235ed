"""What the hook and the command line know about Trainer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from samestep.hooks.deepspeed_sizes import BATCH_KEYS, configured_sizes
from samestep.hooks.framework import BatchSizes, Framework, Launch
from samestep.transformers.saved import FILE, find_checkpoints

if TYPE_CHECKING:
    from samestep.config.model import Config


class TrainerFramework(Framework):
    find_checkpoints = staticmethod(find_checkpoints)

    def claims(self, document: Mapping[str, Any]) -> bool:
        return "auto" in map(document.get, BATCH_KEYS)

    def defaults(self, config: "Config", launch: Launch) -> dict[str, Any]:
        # Outside training, as from get_train_dataloader(), a loader ends with its epoch. Only a mix has no end.
        return super().defaults(config, launch) | {"repeat": len(config.data or ()) > 1}

    def batch_sizes(self, document: Mapping[str, Any], given: BatchSizes) -> BatchSizes:
        return configured_sizes(document, given)


FRAMEWORK = TrainerFramework(
    "Trainer",
    priority=2,  # It runs on Accelerate, and maybe on DeepSpeed.
    state_files=(FILE,),
    takes_bare_section=True,
    overrides={"repeat": True},
    patches={
        "transformers.trainer": "samestep.transformers.patch:install",
        "samestep.transformers.trainer": "samestep.transformers.patch:pass_config",
    },
)
