"""The batch samplers of Megatron and Megatron-Bridge.

They have lived in four modules, and people copy and rename them, so they are recognised by their attributes.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samestep.foreign import SamplerAdapter, SamplerInfo, iterates_as

_NAMES = (
    "MegatronPretrainingSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingBatchSampler",
    "HybridCPMegatronPretrainingSampler",
    "MegatronFullValidationSampler",
)


class Megatron(SamplerAdapter):
    classes = ("object",)

    def accepts(self, obj: Any) -> bool:
        sized = hasattr(obj, "data_parallel_size") or hasattr(obj, "micro_batch_times_data_parallel_size")
        return sized and hasattr(obj, "micro_batch_size") and hasattr(obj, "data_parallel_rank")

    def describe(self, sampler: Any) -> SamplerInfo:
        return _read(sampler)[0]

    def resume(self, sampler: Any, pass_index: int, samples: int) -> Iterator[Any] | None:
        if not hasattr(sampler, "consumed_samples"):
            return None
        # The random samplers count on as they yield, ahead of training. That happens to the copy.
        fresh = copy.copy(sampler)
        fresh.consumed_samples = pass_index * _read(sampler)[1] + samples
        yields: Iterator[Any] = iter(fresh)
        return yields


def _read(sampler: Any) -> tuple[SamplerInfo, int]:
    """The facts, and by how much `consumed_samples` must grow to select the next pass."""
    micro = int(sampler.micro_batch_size)
    size = int(getattr(sampler, "data_parallel_size", 0) or sampler.micro_batch_times_data_parallel_size // micro)
    layout = SamplerInfo(
        batch_size=_share(sampler, micro),
        sharded_over=size,
        rank=sampler.data_parallel_rank,
        drop_last=bool(getattr(sampler, "drop_last", True)),
        len_in_batches=not hasattr(sampler, "total_samples"),
    )
    inherits = any(cls.__name__ in _NAMES for cls in type(sampler).__mro__)
    if not hasattr(sampler, "total_samples") or (inherits and not iterates_as(sampler, *_NAMES)):
        return layout, 0
    total = int(sampler.total_samples)
    known = replace(layout, samples=total, stateless=True, portable=True)
    known = replace(known, settings={"order": "sequential", "samples": total})
    if iterates_as(sampler, "MegatronFullValidationSampler"):
        return replace(known, drop_last=False), 0
    if not hasattr(sampler, "consumed_samples"):
        return layout, 0
    known = replace(known, consumed=sampler.consumed_samples)
    whole_steps = hasattr(sampler, "_global_batch_size_on_this_data_parallel_rank")
    if hasattr(sampler, "last_batch_size"):
        if whole_steps:
            return layout, 0
        active, own_buckets = total - total % (micro * size), bool(getattr(sampler, "data_sharding", True))
        settings = {"order": "random", "data_sharding": own_buckets, "samples": active, "pool": total - total % micro}
        return replace(known, samples=active, interleaved=True, portable=not own_buckets, settings=settings), active
    if whole_steps:
        return _bridge(sampler, known, total)
    if hasattr(sampler, "get_start_end_idx") or iterates_as(sampler, "MegatronPretrainingSampler"):
        return replace(known, granularity=1), 0
    return layout, 0


def _share(sampler: Any, micro: int) -> int:
    """Some of the samplers yield a rank's share of a whole step at once."""
    if hasattr(sampler, "get_start_end_idx_global_batch"):
        return micro * int(sampler.num_micro_batches)
    return int(getattr(sampler, "_global_batch_size_on_this_data_parallel_rank", micro))


def _bridge(sampler: Any, known: SamplerInfo, total: int) -> tuple[SamplerInfo, int]:
    step = (known.batch_size or 1) * known.sharded_over
    samples = total - total % step if known.drop_last else total
    settings = {"order": "batches", "samples": samples, "step": step}
    if shuffles := getattr(sampler, "shuffle", False):
        settings["seed"] = sampler.seed
    # Its counter includes padding, which a position does not.
    period = samples + -samples % step if sampler.pad_samples_to_global_batch_size else samples
    passes, rest = divmod(known.consumed, period or 1)
    info = replace(known, samples=samples, interleaved=True, consumed=passes * samples + rest, settings=settings)
    return info, period if shuffles else 0


ADAPTERS = (Megatron(),)
