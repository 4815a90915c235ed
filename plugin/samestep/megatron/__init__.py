"""The data path for Megatron. Megatron itself is imported when one of these functions needs it."""

from samestep.megatron.provider import add_arguments, datasets_provider
from samestep.megatron.run import topology

__all__ = ["add_arguments", "datasets_provider", "topology"]
