"""What adapters say about foreign samplers and loaders, and what is assumed where there is no adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from samestep.checks import whole_number
from samestep.errors import AdapterError, BatchSizeNotFoundError, ConfigError
from samestep.protocols import BatchLayout
from samestep.registry import Adapter, find_adapter

_WORKER_OPTIONS = ("prefetch_factor", "persistent_workers", "timeout", "worker_init_fn", "multiprocessing_context")


@dataclass(frozen=True, kw_only=True)
class SamplerInfo:
    """Facts about a sampler. Each default claims nothing, and is safe. All but `rank` are equal on every rank."""

    batch_size: int | None = None
    """Indices in one full yield. None if that varies, or if the sampler yields single indices."""
    sharded_over: int = 1
    """How many ranks the sampler is already split over."""
    rank: int | None = None
    samples: int | None = None
    """Samples in a pass over all ranks, without padding. Give it only if all batches but the last are full."""
    drop_last: bool | None = None
    """Whether the last samples of a pass are left out if they do not fill a batch on every rank.

    None keeps all that the sampler yields, in whole batches. Together with `samples` it means True.
    """
    interleaved: bool = False
    """True if the ranks take turns sample by sample, False if batch by batch."""
    len_in_batches: bool = True
    """False if `len(sampler)` is something other than the number of yields."""
    stateless: bool = False
    """True if a pass does not depend on the passes before it. Otherwise a resume replays their indices."""
    portable: bool = False
    """True if the order does not depend on the rank count and the batch size, given equal `settings`."""
    granularity: int | None = None
    """`SamplerAdapter.resume` can start at each multiple of this many samples. None: only at whole batches."""
    repeats: int = 1
    """How often in a row the samples of each micro-step are yielded. If `portable`, a resume may change it."""
    consumed: int = 0
    """The position at which the sampler was built to start."""
    settings: dict[str, Any] = field(default_factory=dict)
    """A little JSON that decides the order, such as a seed. It is saved in states."""

    def __post_init__(self) -> None:
        # NumPy integers would end up in states, which are plain JSON.
        for name, minimum in (("batch_size", 1), ("sharded_over", 1), ("rank", 0), ("samples", 0), ("consumed", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(f"The sampler's {name}", value, minimum))
        if self.drop_last is None and self.samples is not None:
            object.__setattr__(self, "drop_last", True)

    def layout_only(self) -> "SamplerInfo":
        """The facts that still hold for a variant of the sampler with an order of its own."""
        return SamplerInfo(
            batch_size=self.batch_size,
            sharded_over=self.sharded_over,
            rank=self.rank,
            drop_last=self.drop_last,
            len_in_batches=self.len_in_batches,
        )


class SamplerAdapter(Adapter, ABC):
    """Presents a library's samplers to `prepare`."""

    @abstractmethod
    def describe(self, sampler: Any) -> SamplerInfo:
        """The facts about `sampler`, found without iterating or changing it."""

    def resume(self, sampler: Any, pass_index: int, samples: int) -> Iterator[Any] | None:
        """This rank's yields in a pass, after its first `samples` samples over all ranks.

        It is asked only where `describe` gives `samples`, and after `set_epoch`. None means: iterate and skip.
        """
        return None


@dataclass(frozen=True, kw_only=True)
class LoaderParts:
    """A foreign loader, taken apart."""

    dataset: Any
    sampler: Any
    """Each of its yields makes one batch. For a stream it only tells the batch size and `drop_last`."""
    batched: bool = True
    """True if a yield's rows are fetched one by one, False if the data set is indexed with the whole yield."""
    collate_fn: Callable[[Any], Any]
    num_workers: int = 0
    pin_memory: bool = False
    worker_options: dict[str, Any] = field(default_factory=dict)
    """Further DataLoader arguments, for use with workers."""
    generator: torch.Generator | None = None
    split_batches: bool = False
    repeat: bool = False
    device: torch.device | None = None

    @property
    def persistent_workers(self) -> bool:
        return bool(self.worker_options.get("persistent_workers"))

    def rows_per_batch(self, info: SamplerInfo) -> int:
        """The items of a stream that make one batch."""
        return (info.batch_size or 1) if self.batched else 1

    @classmethod
    def of(cls, loader: Any) -> Self:
        """The parts of a torch DataLoader."""
        batched = loader.batch_sampler is not None
        return cls(
            dataset=loader.dataset,
            sampler=loader.batch_sampler if batched else loader.sampler,
            batched=batched,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            worker_options={name: getattr(loader, name) for name in _WORKER_OPTIONS},
            generator=loader.generator,
        )


class LoaderAdapter(Adapter, ABC):
    """Presents a library's loaders to `prepare`."""

    @abstractmethod
    def unwrap(self, loader: Any) -> LoaderParts: ...


def loader_adapter(loader: Any) -> LoaderAdapter | None:
    """The adapter for a loader, if any."""
    return find_adapter(loader, LoaderAdapter)


def unwrap(loader: Any) -> LoaderParts:
    """The parts of any loader that `prepare` takes."""
    if isinstance(loader, LoaderParts):
        return loader
    if adapter := loader_adapter(loader):
        return adapter.unwrap(loader)
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"Expected a torch DataLoader, but got a {name}. Pass a data set to samestep.Loader, and a sampler to a "
            "DataLoader. A loader that comes from samestep is ready as it is."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise ConfigError(
            f"{name} has an __iter__ of its own, whose work would be left out. If it only prefetches, or you do that "
            "work in your loop, pass samestep.foreign.LoaderParts.of(loader) to prepare(). Otherwise register a "
            f"LoaderAdapter for {name}."
        )
    return LoaderParts.of(loader)


def describe(sampler: Any) -> SamplerInfo:
    """The facts about any sampler: from its own `batch_layout()`, else from an adapter, else from its attributes."""
    adapter = find_adapter(sampler, SamplerAdapter)
    info = adapter.describe(sampler) if adapter else _from_attributes(sampler)
    layout = declared_layout(sampler)
    if layout and (layout.batch_size, layout.sharded_over) != (info.batch_size, info.sharded_over):
        return replace(info.layout_only(), batch_size=layout.batch_size, sharded_over=layout.sharded_over, rank=None)
    return info


def resume(sampler: Any, pass_index: int, samples: int) -> Iterator[Any] | None:
    """`SamplerAdapter.resume` for any sampler."""
    adapter = find_adapter(sampler, SamplerAdapter)
    return adapter.resume(sampler, pass_index, samples) if adapter else None


def adapted_batch_size(sampler: Any) -> int | None:
    """The batch size if an adapter knows one. An attribute alone does not show that a sampler yields batches."""
    adapter = find_adapter(sampler, SamplerAdapter)
    return adapter.describe(sampler).batch_size if adapter else None


def declared_layout(obj: Any) -> BatchLayout | None:
    """The answer of the object's own `batch_layout()`, if it has one."""
    if not hasattr(obj, "batch_layout"):
        return None
    if not isinstance(layout := obj.batch_layout(), BatchLayout):
        raise AdapterError(
            f"{type(obj).__name__}.batch_layout() must return a samestep.BatchLayout, but returned {layout!r:.100}."
        )
    return layout


def iterates_as(obj: Any, *names: str) -> bool:
    """Whether the object's `__iter__` is that of a class with one of these names, and not a subclass's own."""
    owner = next((cls for cls in type(obj).__mro__ if "__iter__" in vars(cls)), object)
    # Libraries often give a subclass its parent's name. A bare name then means the parent.
    namesake = any(cls.__name__ == owner.__name__ for cls in owner.__mro__[1:])
    return f"{owner.__module__}.{owner.__qualname__}" in names or (owner.__name__ in names and not namesake)


def drop_last_of(sampler: Any) -> bool | None:
    """A sampler's `drop_last` attribute, if it has one."""
    return None if (value := getattr(sampler, "drop_last", None)) is None else bool(value)


def size_not_found(obj: Any, needed_by: str) -> BatchSizeNotFoundError:
    """The error for a batch size that is needed and not known."""
    return BatchSizeNotFoundError(
        f"{needed_by} needs the batch size, and {type(obj).__name__} does not declare one. Give the class a "
        "batch_layout() method that returns a samestep.BatchLayout, or a batch_size attribute; or call "
        "prepare(..., batch_size=...); or register an adapter in the entry-point group samestep.adapters."
    )


def check_micro_batch_size(wanted: int | None, own: int | None, obj: Any) -> None:
    """Refuse a framework's micro-batch size that is not that of `obj`, where both are known."""
    if wanted is not None and own not in (None, wanted):
        raise ConfigError(
            f"The framework's micro-batch size is {wanted}, but the DataLoader over {type(obj).__name__} gives each "
            f"rank batches of {own}. Make them equal."
        )


def _from_attributes(sampler: Any) -> SamplerInfo:
    sizes = (getattr(sampler, name, None) for name in ("batch_size", "micro_batch_size"))
    return SamplerInfo(
        batch_size=next((int(size) for size in sizes if isinstance(size, Integral) and int(size) > 0), None),
        drop_last=drop_last_of(sampler),
    )
