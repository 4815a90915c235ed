"""`prepare` and `batch_layout`."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samestep.errors import ConfigError
from samestep.foreign.adapters import (
    LoaderParts,
    SamplerInfo,
    declared_layout,
    describe,
    loader_adapter,
    size_not_found,
    unwrap,
)
from samestep.foreign.fetching import Fetcher
from samestep.foreign.indexed import SamplerOrder
from samestep.foreign.prepared import Prepared
from samestep.foreign.sampling import SamplerRun
from samestep.foreign.sharded import ShardedStreamOrder
from samestep.foreign.streams import PreparedStream
from samestep.loader.base import BaseLoader
from samestep.protocols import BatchLayout
from samestep.runtime.settings import PrepareOptions, Settings, SharedOptions
from samestep.runtime.topology import Topology
from samestep.runtime.validation import takes
from samestep.sources.opening import sample_digest


def batch_layout(sampler_or_loader: Any) -> BatchLayout:
    """The samples in one yielded batch, and the ranks that they are already split over."""
    obj = sampler_or_loader
    if layout := declared_layout(obj):
        return layout
    adapter = loader_adapter(obj)
    if adapter or isinstance(obj, DataLoader):
        parts = adapter.unwrap(obj) if adapter else LoaderParts.of(obj)
        obj, info = _origin(parts), describe(parts.sampler)
    else:
        info = describe(obj)
    if info.batch_size is None:
        raise size_not_found(obj, "batch_layout()")
    return BatchLayout(info.batch_size, info.sharded_over)


@takes(PrepareOptions)
def prepare(
    dataloader: Any, *, grad_accum_steps: int = 1, topology: Topology | None = None, **options: Any
) -> BaseLoader:
    """This rank's batches of a DataLoader, in its sampler's order, with a position that can be saved.

    Args:
        dataloader: A torch DataLoader, or a loader for which an adapter is installed.
        split_batches: Cut each batch into one part per rank, instead of giving the ranks whole batches in turn.
        batch_size: The samples in one of the DataLoader's batches, for a sampler that does not say.
        already_sharded: True if each rank's DataLoader yields only that rank's data. None asks the sampler.
        grad_accum_steps: Batches per optimizer step. Epochs end at whole steps.
        seed: Seeds the global random generators for the sampler and for transforms.
        repeat: Go on from epoch to epoch without end.
        topology: The data-parallel group. Default: all ranks.
        lanes: For a stream, the files read at once. Default: 1 if it is not shuffled, else that of `Loader`.
        revise_at: For a stream that samestep splits, as in `Loader`.
        timeout: Seconds to wait for the other ranks, and for a worker unless the DataLoader has a timeout of its own.
    """
    lanes = options.pop("lanes", None)
    given = PrepareOptions.from_code(options | ({} if lanes is None else {"lanes": lanes}))
    seed, already_sharded, parts = given.seed, given.already_sharded, unwrap(dataloader)
    worker_options = parts.worker_options | {"timeout": parts.worker_options.get("timeout") or given.timeout}
    parts = replace(parts, split_batches=given.split_batches or parts.split_batches, worker_options=worker_options)
    shared = {name: getattr(given, name) for name in SharedOptions.model_fields if name in given.model_fields_set}
    shared["repeat"] = given.repeat or parts.repeat
    settings = Settings.of(shared | {"collate_fn": parts.collate_fn, "applies_masks": False})
    streams = isinstance(parts.dataset, IterableDataset)
    origin = _origin(parts)
    info = _info(dataloader, parts, given.batch_size)
    if parts.split_batches and info.batch_size is None:
        raise size_not_found(origin, "split_batches=True")
    if lanes is not None and (already_sharded or not streams):
        raise ConfigError("lanes has an effect only on a stream that samestep splits over the ranks. Leave it out.")
    if given.revise_at is not None and (already_sharded or not streams):
        raise ConfigError(
            "revise_at needs an order that samestep owns, but this DataLoader's sampler or stream decides which rows "
            "come when. Leave it out. To change the data, start it afresh (under a framework, with afresh_at_step)."
        )
    loader: BaseLoader
    if streams and already_sharded:
        stream_order = partial(ShardedStreamOrder, parts=parts, info=info, seed=seed)
        loader = Prepared(stream_order, origin, settings, topology, grad_accum_steps)
    elif streams:
        loader = PreparedStream(parts, info, grad_accum_steps=grad_accum_steps, topology=topology, **shared)
    else:
        fetcher = Fetcher(parts, seed)
        run = SamplerRun(parts, info, seed, fetcher.set_epoch)
        make_order = partial(
            SamplerOrder,
            parts=parts,
            info=info,
            run=run,
            fetcher=fetcher,
            already_sharded=already_sharded,
            seed=seed,
            data_digest=sample_digest(parts.dataset),
        )
        loader = Prepared(make_order, origin, settings, topology, grad_accum_steps, info.consumed)
    loader.device = parts.device
    return loader


def _origin(parts: LoaderParts) -> Any:
    """What errors name as the maker of the batches."""
    return parts.dataset if isinstance(parts.dataset, IterableDataset) else parts.sampler


def _info(dataloader: Any, parts: LoaderParts, batch_size: int | None) -> SamplerInfo:
    """The facts about the sampler, completed by what the loader and the user say."""
    info = describe(parts.sampler)
    if info.batch_size is None and not parts.batched:
        # Each index stands for a batch that the data set has made, so counts of indices say nothing about samples.
        drop_last = info.drop_last if info.samples is None and not isinstance(parts.dataset, IterableDataset) else False
        info = replace(info, samples=None, portable=False, drop_last=drop_last)
    claims = {type(parts.sampler).__name__: info.batch_size}
    if layout := declared_layout(dataloader):
        claims[type(dataloader).__name__] = layout.batch_size
        if layout.sharded_over > info.sharded_over:
            info = replace(info.layout_only(), sharded_over=layout.sharded_over, rank=None)
    if batch_size is not None:
        claims["the batch_size argument"] = batch_size
    sizes = {size for size in claims.values() if size}
    if len(sizes) > 1:
        said = ", ".join(f"{who} says {size}" for who, size in claims.items() if size)
        raise ConfigError(f"The batch sizes contradict each other: {said}. Make them equal, or declare only one.")
    return replace(info, batch_size=sizes.pop()) if sizes else info
