"""DeepSpeed's loaders."""

from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, default_collate

from samestep.errors import ConfigError
from samestep.foreign import LoaderAdapter, LoaderParts, unwrap
from samestep.foreign.adapters import adapted_batch_size

_MODULE = "deepspeed.runtime.dataloader"


class EngineLoader(LoaderAdapter):
    classes = (f"{_MODULE}.DeepSpeedDataLoader",)

    def unwrap(self, loader: Any) -> LoaderParts:
        if loader.curriculum_learning_enabled:
            raise ConfigError(
                "DeepSpeed's curriculum sampler keeps a state of its own and cannot be resumed by samestep. "
                "Turn curriculum learning off, or use DeepSpeed's loader as it is."
            )
        sampler = loader.data_sampler
        # DeepSpeed takes every sampler for one of single indices, also those that are known to yield batches.
        if not (own_size := adapted_batch_size(sampler)):
            sampler = BatchSampler(sampler, loader.batch_size, bool(loader.dataloader_drop_last))
        elif own_size != loader.batch_size:
            raise ConfigError(
                f"DeepSpeed's micro-batch size is {loader.batch_size}, but {type(sampler).__name__} yields batches "
                f"of {own_size}. Make them equal."
            )
        return LoaderParts(
            dataset=loader.dataset,
            sampler=sampler,
            collate_fn=loader.collate_fn or default_collate,
            num_workers=loader.num_local_io_workers,
            pin_memory=loader.pin_memory,
        )


class Repeating(LoaderAdapter):
    classes = (f"{_MODULE}.RepeatingLoader",)

    def unwrap(self, loader: Any) -> LoaderParts:
        return replace(unwrap(loader.loader), repeat=True)


ADAPTERS = (EngineLoader(), Repeating())
