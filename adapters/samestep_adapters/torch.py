"""The samplers of torch and torchdata, and torchdata's loader."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import xxhash
from torch.utils.data import BatchSampler

from samestep.errors import ConfigError
from samestep.foreign import LoaderAdapter, LoaderParts, SamplerAdapter, SamplerInfo, describe, iterates_as, resume
from samestep.foreign.adapters import adapted_batch_size, drop_last_of

_TORCHDATA = "torchdata.stateful_dataloader"
_HAS_STATE = (
    "has been given a state of its own, which samestep would not follow. Prepare a fresh one, and call "
    "load_state_dict() or seek() on the result."
)


def shuffled_info(sampler: Any, **settings: Any) -> SamplerInfo:
    """An unsplit sampler of single indices that draws from its `generator`, or else from torch's global one."""
    if sampler.generator is not None:
        settings["generator"] = xxhash.xxh3_64_hexdigest(sampler.generator.get_state().numpy().tobytes())
    stateless = sampler.generator is None
    return SamplerInfo(samples=len(sampler), stateless=stateless, portable=True, granularity=1, settings=settings)


def distributed_info(sampler: Any, rows: int, **settings: Any) -> SamplerInfo:
    """A sampler of single indices that pads or cuts one order to `total_size`, and interleaves the ranks."""
    return SamplerInfo(
        sharded_over=sampler.num_replicas,
        rank=sampler.rank,
        samples=min(rows, sampler.total_size),
        interleaved=True,
        stateless=True,
        portable=True,
        granularity=sampler.num_replicas,
        settings={"seed": int(sampler.seed), **settings},
    )


class Sequential(SamplerAdapter):
    classes = ("torch.utils.data.sampler.SequentialSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if not iterates_as(sampler, "SequentialSampler"):
            return SamplerInfo()
        settings = {"order": "sequential"}
        return SamplerInfo(samples=len(sampler), stateless=True, portable=True, granularity=1, settings=settings)

    def resume(self, sampler: Any, pass_index: int, samples: int) -> Iterator[Any]:
        return iter(range(samples, len(sampler)))


class Random(SamplerAdapter):
    classes = (
        "torch.utils.data.sampler.RandomSampler",
        "torch.utils.data.sampler.SubsetRandomSampler",
        "torch.utils.data.sampler.WeightedRandomSampler",
        f"{_TORCHDATA}.sampler.RandomSampler",
    )

    def describe(self, sampler: Any) -> SamplerInfo:
        if iterates_as(sampler, "SubsetRandomSampler"):
            return shuffled_info(sampler, order="subset", samples=len(sampler))
        if iterates_as(sampler, "RandomSampler"):
            return shuffled_info(sampler, order="random", samples=len(sampler), replacement=sampler.replacement)
        if iterates_as(sampler, "WeightedRandomSampler"):
            return shuffled_info(sampler, order="weighted", samples=len(sampler), replacement=sampler.replacement)
        return SamplerInfo()


class Distributed(SamplerAdapter):
    classes = ("torch.utils.data.distributed.DistributedSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if getattr(sampler, "next_yielded", None):
            raise ConfigError(f"{type(sampler).__name__} {_HAS_STATE}")
        if not iterates_as(sampler, "DistributedSampler", "StatefulDistributedSampler"):
            return SamplerInfo(sharded_over=sampler.num_replicas, rank=sampler.rank)
        return distributed_info(sampler, len(sampler.dataset), order="distributed", shuffle=bool(sampler.shuffle))


class Batches(SamplerAdapter):
    classes = ("torch.utils.data.sampler.BatchSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        # Subclasses need not have called BatchSampler.__init__.
        inner = getattr(sampler, "sampler", None)
        info = describe(inner)
        batch_size, drop_last = getattr(sampler, "batch_size", None), drop_last_of(sampler)
        if not iterates_as(sampler, "BatchSampler", f"{_TORCHDATA}.sampler.BatchSampler"):
            return replace(info.layout_only(), batch_size=batch_size or None, drop_last=drop_last)
        if adapted_batch_size(inner):
            raise ConfigError(
                f"{type(inner).__name__} yields batches, but is used as a sampler of single indices. "
                "Pass it to the DataLoader as batch_sampler=."
            )
        return replace(info, batch_size=batch_size, drop_last=drop_last)

    def resume(self, sampler: Any, pass_index: int, samples: int) -> Iterator[Any]:
        indices = resume(sampler.sampler, pass_index, samples)
        if indices is None:
            indices = islice(sampler.sampler, samples // describe(sampler.sampler).sharded_over, None)
        return iter(BatchSampler(indices, sampler.batch_size, sampler.drop_last))


class Stateful(LoaderAdapter):
    classes = (f"{_TORCHDATA}.stateful_dataloader.StatefulDataLoader",)

    def accepts(self, obj: Any) -> bool:
        return iterates_as(obj, *self.classes)

    def unwrap(self, loader: Any) -> LoaderParts:
        if loader.next_iter_state is not None:
            raise ConfigError(f"{type(loader).__name__} {_HAS_STATE}")
        # The order is the sampler's alone: what this loader draws from the generator depends on its worker count.
        return replace(LoaderParts.of(loader), generator=None)


ADAPTERS = (Sequential(), Random(), Distributed(), Batches(), Stateful())
