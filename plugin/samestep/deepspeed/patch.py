"""For `samestep run`: turns the plugin on in `deepspeed.initialize`."""

import functools
from typing import Any

from samestep.hooks.switch import Switch


def install(deepspeed: Any, switch: Switch) -> None:
    original = deepspeed.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        from samestep.deepspeed.start import start

        return start(original, args, kwargs, switch)

    deepspeed.initialize = initialize
