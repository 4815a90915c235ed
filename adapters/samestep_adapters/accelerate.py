"""Accelerate's samplers and prepared loaders."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from samestep.errors import ConfigError
from samestep.foreign import LoaderAdapter, LoaderParts, SamplerAdapter, SamplerInfo, describe, iterates_as

_MODULE = "accelerate.data_loader"
_SKIPPING = (
    "The loader comes from skip_first_batches(), and would skip batches in every epoch. "
    "Prepare the original loader, and call load_state_dict() or seek() on the result."
)


class Seedable(SamplerAdapter):
    classes = (f"{_MODULE}.SeedableRandomSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if not iterates_as(sampler, "SeedableRandomSampler"):
            return SamplerInfo()
        settings = {"order": "seedable", "seed": int(sampler.initial_seed), "replacement": sampler.replacement}
        return SamplerInfo(samples=len(sampler), stateless=True, portable=True, granularity=1, settings=settings)


class ShardedBatches(SamplerAdapter):
    classes = (f"{_MODULE}.BatchSamplerShard",)

    def describe(self, sampler: Any) -> SamplerInfo:
        info, size = describe(sampler.batch_sampler), sampler.num_processes
        if info.sharded_over > 1 and size > 1:
            raise ConfigError(
                f"Accelerate has split a sampler over {size} ranks that was already split over {info.sharded_over}, "
                "so most rows would be lost. Give samestep.prepare() the DataLoader as it was before Accelerate's."
            )
        if size > 1:
            batch_size = info.batch_size and info.batch_size // (size if sampler.split_batches else 1)
            info = replace(
                info, batch_size=batch_size, sharded_over=size, rank=sampler.process_index, interleaved=False
            )
        # Its padding repeats the start of the pass, so a resume runs through it from there.
        info = replace(info, granularity=None, consumed=0)
        return info if iterates_as(sampler, "BatchSamplerShard") else info.layout_only()

    def resume(self, sampler: Any, pass_index: int, samples: int) -> Iterator[Any] | None:
        info = self.describe(sampler)
        if sampler.even_batches or not (info.samples and info.batch_size):
            return None
        # A rank that is left without a row must repeat one that the sampler allows, so keep one of the padding.
        even = copy.copy(sampler)
        even.even_batches = True
        size, width = info.batch_size, info.batch_size * sampler.num_processes
        left = info.samples - size * sampler.process_index
        batches = (batch[: max(left - number * width, 1)] for number, batch in enumerate(even))
        return islice(batches, samples // width, None)


class Skipping(SamplerAdapter):
    classes = (f"{_MODULE}.SkipBatchSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if sampler.skip_batches:
            raise ConfigError(_SKIPPING)
        return replace(describe(sampler.batch_sampler), granularity=None, consumed=0)


class PreparedLoader(LoaderAdapter):
    classes = (f"{_MODULE}.DataLoaderAdapter",)

    def unwrap(self, loader: Any) -> LoaderParts:
        if loader.skip_batches:
            raise ConfigError(_SKIPPING)
        parts = LoaderParts.of(loader.base_dataloader)
        if hasattr(loader, "split_batches"):
            # The dispatching kind, which splits what rank 0 has read. What is inside it is not split.
            return replace(parts, split_batches=loader.split_batches, device=loader.state.device)
        if isinstance(parts.sampler, BatchSampler) and iterates_as(parts.dataset, "IterableDatasetShard"):
            parts = replace(parts, dataset=parts.dataset.dataset)
        return replace(parts, device=getattr(loader, "device", None))


ADAPTERS = (Seedable(), ShardedBatches(), Skipping(), PreparedLoader())
