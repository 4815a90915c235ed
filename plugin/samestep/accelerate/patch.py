"""Makes `accelerator.prepare(loader)` tie a samestep loader. Accelerate would return it untouched, and has no hook.

Under `samestep run --config`, it also makes such a loader of the script's DataLoader.
"""

import sys
from collections.abc import Callable
from typing import Any

from samestep.errors import ConfigError
from samestep.hooks.accelerator.internals import PREPARING
from samestep.hooks.switch import Switch
from samestep.imports import patch_function


def install(module: Any) -> None:
    """Wrapping `prepare` alone would miss a call whose own arguments are the first to import samestep."""
    for name in PREPARING:
        if hasattr(getattr(module, "Accelerator", None), name):
            patch_function(module.Accelerator, name, _tie_and_call)


def _tie_and_call(method: Callable[..., Any], /, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    base = sys.modules.get("samestep.loader.base")  # Without it there can be no loader.
    for number, each in enumerate(args):
        if base and isinstance(each, base.BaseLoader):
            from samestep.accelerate.tie import tie_in_prepare

            wanted = kwargs.get("device_placement")
            if isinstance(wanted, list | tuple):  # Accelerate itself refuses one of the wrong length.
                wanted = wanted[number] if len(wanted) == len(args) else None
            tie_in_prepare(accelerator, each, wanted)
    return method(accelerator, *args, **kwargs)


def replace_loader(module: Any, switch: Switch) -> None:
    """The first DataLoader that the script prepares is taken for its training data."""

    def prepare(original: Any, /, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.utils.data import DataLoader

        if switch.config is None or switch.driven:
            return original(accelerator, *args, **kwargs)
        switch.accelerated, objects = True, list(args)
        for number, each in enumerate(objects):
            if isinstance(each, DataLoader) and not switch.on:
                from samestep.accelerate.unchanged import in_place_of

                objects[number] = in_place_of(each, accelerator, switch.config)
        return original(accelerator, *objects, **kwargs)

    patch_function(module.Accelerator, "prepare", prepare)
    skip_nothing(module, switch)  # It holds the function under a name of its own.


def skip_nothing(module: Any, switch: Switch) -> None:
    if switch.config:
        patch_function(module, "skip_first_batches", _skip)


def _skip(original: Callable[..., Any], /, dataloader: Any, num_batches: int = 0) -> Any:
    """A script skips to its place after `load_state`, which has moved a samestep loader there already."""
    from samestep.loader.base import BaseLoader

    if not isinstance(dataloader, BaseLoader):
        return original(dataloader, num_batches)
    if num_batches and not getattr(dataloader, "was_resumed", dataloader.position):
        raise ConfigError(
            f"The script skips {num_batches} batches, but has loaded no data state, so it would train on them again. "
            "Resume with accelerator.load_state() before skip_first_batches()."
        )
    return dataloader
