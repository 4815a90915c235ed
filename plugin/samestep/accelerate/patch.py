"""Makes `accelerator.prepare(loader)` tie a samestep loader. Accelerate would return it untouched, and has no hook."""

import sys
from collections.abc import Callable
from typing import Any

from samestep.hooks.accelerator.internals import PREPARING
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
