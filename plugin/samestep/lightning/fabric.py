"""Lets Fabric's `setup_dataloaders` and `load` take a samestep loader."""

from collections.abc import Callable
from typing import Any

from samestep.imports import after_import, patch_function
from samestep.lightning.ranks import follow_strategy, is_loader


def install(module: Any) -> None:
    if hasattr(module, "Fabric"):
        after_import("samestep.runtime.topology", "samestep.lightning.ranks:wait_for_group")
        patch_function(module.Fabric, "setup_dataloaders", _setup)
        patch_function(module.Fabric, "load", _load)


def _setup(method: Callable[..., Any], fabric: Any, /, *loaders: Any, **options: Any) -> Any:
    """Fabric refuses all but DataLoaders."""
    if not any(map(is_loader, loaders)):
        return method(fabric, *loaders, **options)
    fabric._validate_launched()
    for loader in filter(is_loader, loaders):
        follow_strategy(fabric.strategy, loader)
        if options.get("move_to_device", True):
            loader.device = fabric.device
    ready = [each if is_loader(each) else method(fabric, each, **options) for each in loaders]
    return ready[0] if len(ready) == 1 else ready


def _load(method: Callable[..., Any], fabric: Any, /, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
    """From a sharded checkpoint, Fabric puts the saved state in the loader's place, and does not load it."""
    loaders = {key: value for key, value in state.items() if is_loader(value)} if isinstance(state, dict) else {}
    rest = method(fabric, path, state, *args, **kwargs)
    for key, loader in loaders.items():
        saved, state[key] = state[key], loader
        if saved is not loader:
            loader.load_state_dict(saved)
    return rest
