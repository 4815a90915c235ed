"""`samestep run`: runs an unchanged script with the plugin on, by patching the frameworks that it imports."""

import runpy
import sys
from pathlib import Path

from samestep.hooks.framework import frameworks
from samestep.hooks.switch import Switch
from samestep.imports import after_import


def run(script: str, arguments: list[str], config: str | None = None) -> None:
    """Run `script` as `python script *arguments` would. The patches last for the process."""
    switch = Switch(None if config is None else Path(config).absolute())  # The script may change its folder.
    after_import("samestep.loader.base", "samestep.hooks.switch:watch_loaders", switch)
    after_import("torch.optim.optimizer", "samestep.hooks.switch:watch_optimizers", switch)
    for framework in frameworks().values():
        for module, patch in framework.patches.items():
            after_import(module, patch, switch)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    try:
        # Python makes `__file__` absolute, and scripts build paths on its folder.
        runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except SystemExit as end:
        if end.code or {"-h", "--help"} & set(arguments):
            raise
    switch.require_on("The script has ended")
