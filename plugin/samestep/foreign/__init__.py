"""Keep your DataLoader, its sampler and its order."""

from samestep.foreign.adapters import (
    LoaderAdapter,
    LoaderParts,
    SamplerAdapter,
    SamplerInfo,
    describe,
    iterates_as,
    resume,
    unwrap,
)
from samestep.foreign.api import batch_layout, prepare

__all__ = [
    "LoaderAdapter",
    "LoaderParts",
    "SamplerAdapter",
    "SamplerInfo",
    "batch_layout",
    "describe",
    "iterates_as",
    "prepare",
    "resume",
    "unwrap",
]
