"""What the hook and the command line know about DeepSpeed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from samestep.deepspeed.saved import find_checkpoints
from samestep.errors import ConfigError
from samestep.hooks.deepspeed_sizes import BATCH_KEYS, configured_sizes
from samestep.hooks.framework import BatchSizes, Framework, Launch

if TYPE_CHECKING:
    from samestep.config.model import Config


class DeepSpeedFramework(Framework):
    find_checkpoints = staticmethod(find_checkpoints)

    def parse_document(self, text: str) -> Any:
        import hjson  # DeepSpeed's own reader, which allows comments.

        return hjson.loads(text, object_pairs_hook=_unique)

    def claims(self, document: Mapping[str, Any]) -> bool:
        return any(key in document for key in BATCH_KEYS)

    def check(self, config: "Config", launch: Launch) -> None:
        match launch.document:
            case {"data_efficiency": {"data_sampling": {"curriculum_learning": {"enabled": enabled}}}} if enabled:
                raise ConfigError(
                    "DeepSpeed's curriculum learning (data_efficiency.data_sampling.curriculum_learning) picks the "
                    'samples itself, so it cannot be combined with the "samestep" section. Remove one of them.'
                )

    def defaults(self, config: "Config", launch: Launch) -> dict[str, Any]:
        document = launch.document
        return {"drop_last": document["dataloader_drop_last"]} if "dataloader_drop_last" in document else {}

    def batch_sizes(self, document: Mapping[str, Any], given: BatchSizes) -> BatchSizes:
        total, micro, accum = configured_sizes(document, given)
        return BatchSizes(total, micro, accum or (None if total and micro else 1))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("A key appears twice.")
    return result


FRAMEWORK = DeepSpeedFramework("DeepSpeed", has_seed=False, patches={"deepspeed": "samestep.deepspeed.patch:install"})
