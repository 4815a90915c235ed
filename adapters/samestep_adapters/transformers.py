"""The samplers of transformers and TRL.

Their `batch_size` is the width of a group of samples, not the size of a yield: they yield single indices.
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


class Repeating(SamplerAdapter):
    """GRPO's. Each micro-step gets all prompts of a generation, so its repeats follow the accumulation steps."""

    classes = ("trl.trainer.utils.RepeatSampler",)

    def describe(self, sampler: Any) -> SamplerInfo:
        if not iterates_as(sampler, "RepeatSampler"):
            return SamplerInfo()
        prompts, copies = int(sampler.batch_size), int(sampler.mini_repeat_count)
        return SamplerInfo(
            samples=len(sampler),
            stateless=not sampler.shuffle,
            portable=True,
            granularity=prompts * copies,
            repeats=int(sampler.repeat_count),
            settings={"prompts": prompts, "copies": copies, "shuffle": bool(sampler.shuffle), "seed": sampler.seed},
        )


ADAPTERS = (LengthGrouped(), DistributedLengthGrouped(), Looping(), ShardedIndices(), Rebalanced(), Repeating())
