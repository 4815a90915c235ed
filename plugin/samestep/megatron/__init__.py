"""The data path for Megatron. Megatron itself is imported when one of these functions needs it."""

from typing import TYPE_CHECKING

from samestep.imports import lazy_names

if TYPE_CHECKING:
    from samestep.megatron.provider import add_arguments as add_arguments
    from samestep.megatron.provider import datasets_provider as datasets_provider
    from samestep.megatron.run import topology as topology

__all__ = ["add_arguments", "datasets_provider", "topology"]
__getattr__ = lazy_names(__name__, {"add_arguments": "provider", "datasets_provider": "provider", "topology": "run"})
