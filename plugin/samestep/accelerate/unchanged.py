"""The loader that `samestep run --config` gives an Accelerate script in place of its DataLoader."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from samestep.accelerate.framework import FRAMEWORK
from samestep.accelerate.tie import prepare
from samestep.config.build import build_loader
from samestep.config.model import Config, read_config
from samestep.errors import ConfigError
from samestep.hooks.accelerator.mesh import topology_of
from samestep.hooks.framework import Launch
from samestep.loader.base import BaseLoader


def in_place_of(dataloader: DataLoader[Any], accelerator: Any, path: Path) -> BaseLoader:
    """The DataLoader's own order or, if the config has `data`, that data in batches of the same size."""
    config = read_config(path)
    FRAMEWORK.check(config, Launch())
    loader = _build(config, dataloader, accelerator)
    prepare(accelerator, loader, start_position=config.start_position, afresh_at_step=config.afresh_at_step)
    _Watch(accelerator, loader)
    # Scripts expect these of a prepared DataLoader. set_epoch has nothing to do: the loader counts epochs.
    sampler = SimpleNamespace(set_epoch=lambda epoch: None)
    vars(loader).update(batch_size=dataloader.batch_size, sampler=sampler, set_epoch=sampler.set_epoch)
    if config.data is None:
        vars(loader)["dataset"] = dataloader.dataset
    return loader


def _build(config: Config, dataloader: DataLoader[Any], accelerator: Any) -> BaseLoader:
    topology, size = topology_of(accelerator), dataloader.batch_size
    build = partial(build_loader, config, dataloader, grad_accum_steps=1, topology=topology)
    if config.data is None:
        return build(micro_batch_size=None, defaults={"split_batches": accelerator.split_batches})
    if size and accelerator.split_batches:
        if size % topology.size:
            raise ConfigError(f"split_batches cannot cut batches of {size} into {topology.size} equal parts.")
        size //= topology.size
    workers = {"num_workers": dataloader.num_workers, "pin_memory": dataloader.pin_memory}
    collate_fn = None if dataloader.collate_fn is default_collate else dataloader.collate_fn
    return build(micro_batch_size=size, collate_fn=collate_fn, defaults=workers | {"repeat": len(config.data) > 1})


class _Watch:
    """Sees to it that the script trains on the loader, and from where the loader stands."""

    def __init__(self, accelerator: Any, loader: BaseLoader) -> None:
        self._accelerator, self._loader, self._has_trained = accelerator, loader, False
        self._start: dict[str, Any] | None = None
        """The state at the first loop since the script began, or since it loaded a checkpoint."""
        self._taken = 0
        accelerator.register_load_state_pre_hook(self._on_load)
        accelerator.backward = partial(self._backward, accelerator.backward)
        vars(loader).update(_iterate=partial(self._iterate, loader._iterate), was_resumed=False)

    def _on_load(self, *_: Any) -> None:
        self._start, self._has_trained = None, False
        vars(self._loader)["was_resumed"] = True

    def _iterate(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._has_trained:
            if self._start is None:
                self._start = self._loader.state_dict()
            else:  # The script has only looked at the data.
                self._loader.load_state_dict(self._start)
            self._taken = 0
        for batch in iterate():
            self._taken += 1
            yield batch

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not self._has_trained:
            if not self._taken or isinstance(self._accelerator.gradient_state.active_dataloader, DataLoader):
                raise ConfigError(
                    "samestep has taken the first DataLoader in accelerator.prepare() for the training data, but the "
                    "script trains on other batches. Prepare the training DataLoader first, and iterate the result."
                )
            if self._taken > self._accelerator.gradient_accumulation_steps:
                raise ConfigError(
                    f"The script has taken {self._taken} batches before its first backward pass, so they would be lost "
                    "at every restart. If it skips to the resumed step, remove that: load_state() has moved the loader."
                )
            self._has_trained = True
        backward(*args, **kwargs)
