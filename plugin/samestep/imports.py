"""Puts off imports and patches, so that `import samestep` is cheap and loads no framework."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name from its submodule in `homes` at first use."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find


def after_import(name: str, patch: str, *args: Any) -> None:
    """Call `patch(module, *args)` once the module `name` is imported. `patch` is written as "module:function".

    The module is not imported here: scripts set environment variables first, and may not use it at all.
    """

    def apply(module: Any) -> None:
        pkgutil.resolve_name(patch)(module, *args)

    if sys.modules.get(name) is not None:
        apply(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, apply))


def patch_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route each call of a class's or a module's function through `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)


class _ImportWatcher:
    """Leaves finding a module to the other finders, and calls `apply` when its code has run."""

    def __init__(self, name: str, apply: Callable[[Any], None]) -> None:
        self._name, self._apply = name, apply

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_apply(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # A zip archive has one loader for many modules.
                    self._apply(module)

            spec.loader.exec_module = execute_and_apply  # type: ignore[method-assign]
        return spec
