"""For `samestep run`: turns the plugin on in `deepspeed.initialize`."""

from typing import Any

from samestep.hooks.switch import Switch
from samestep.imports import patch_function


def install(deepspeed: Any, switch: Switch) -> None:
    def initialize(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        from samestep.deepspeed.start import start

        return start(original, args, kwargs, switch)

    patch_function(deepspeed, "initialize", initialize)
