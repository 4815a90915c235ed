"""The samplers of transformers.

Their `batch_size` is the width of a group of similar lengths, not the size of a yield: they yield single indices.
"""

from typing import Any

from samestep.foreign import SamplerAdapter, SamplerInfo, iterates_as
from samestep_adapters.torch import distributed_info, shuffled_info

_MODULE = "transformers.trainer_pt_utils"


class LengthGrouped(SamplerAdapter):
    classes = (f"{_MODULE}.LengthGroupedSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if not iterates_as(sampler, "LengthGroupedSampler"):
            return SamplerInfo()
        return shuffled_info(sampler, order="length-grouped", group=int(sampler.batch_size))


class DistributedLengthGrouped(SamplerAdapter):
    classes = (f"{_MODULE}.DistributedLengthGroupedSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        settings = {"order": "distributed length-grouped", "group": int(sampler.batch_size)}
        info = distributed_info(sampler, len(sampler.lengths), **settings)
        return info if iterates_as(sampler, "DistributedLengthGroupedSampler") else info.layout_only()


class Looping(SamplerAdapter):
    """Its `len()` leaves out the indices that it adds."""

    classes = (f"{_MODULE}.DistributedSamplerWithLoop",)

    def describe(self, sampler: Any) -> SamplerInfo:
        return SamplerInfo(sharded_over=sampler.num_replicas, rank=sampler.rank, len_in_batches=False)


class ShardedIndices(SamplerAdapter):
    classes = (f"{_MODULE}.ShardSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        return SamplerInfo(sharded_over=sampler.num_processes, rank=sampler.process_index)


class Rebalanced(SamplerAdapter):
    """This one yields batches, of sizes that vary."""

    classes = (f"{_MODULE}.BatchRebalanceSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        stateless = iterates_as(sampler, "BatchRebalanceSampler")
        return SamplerInfo(sharded_over=sampler.dp_size, rank=sampler.rank, stateless=stateless)


ADAPTERS = (LengthGrouped(), DistributedLengthGrouped(), Looping(), ShardedIndices(), Rebalanced())
