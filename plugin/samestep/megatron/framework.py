"""What the hook and the command line know about Megatron."""

from typing import TYPE_CHECKING, Any

from samestep.errors import ConfigError
from samestep.hooks.framework import Framework, Launch
from samestep.megatron.saved import FILE_NAME, find_checkpoints

if TYPE_CHECKING:
    from samestep.config.model import Config


class MegatronFramework(Framework):
    find_checkpoints = staticmethod(find_checkpoints)

    def check(self, config: "Config", launch: Launch) -> None:
        if config.batch_size_schedule is not None:
            raise ConfigError(
                'Megatron sets the batch size itself. Replace "batch_size_schedule" by --step-batch-size-schedule.'
            )

    def defaults(self, config: "Config", launch: Launch) -> dict[str, Any]:
        return super().defaults(config, Launch(seed=launch.seed))  # No flag of Megatron's turns shuffling off.


FRAMEWORK = MegatronFramework("Megatron", state_files=(FILE_NAME,), takes_bare_section=True)
