"""Under `samestep run`, stops a script that would train without samestep."""

from typing import Any

from samestep.errors import ConfigError
from samestep.imports import patch_function


class Switch:
    """Whether the plugin is on. The frameworks' patches share one."""

    on = False
    """True once a config has had the section, or the script has built a samestep loader itself."""
    driven = False
    """True once a framework such as Trainer has taken the section. The engine that it drives then needs no data."""

    def require_on(self, event: str) -> None:
        if not self.on:
            raise ConfigError(
                f'{event}, but samestep is not switched on: no DeepSpeed config with a "samestep" section has reached '
                'deepspeed.initialize() or a Trainer. Add "samestep": {} to that config, or start the script without '
                "`samestep run`. A script that does not use DeepSpeed needs samestep.transformers.Trainer or a "
                "samestep.Loader."
            )


def watch_optimizers(module: Any, switch: Switch) -> None:
    module.register_optimizer_step_pre_hook(lambda *_: switch.require_on("The script takes an optimizer step"))


def watch_loaders(module: Any, switch: Switch) -> None:
    def init(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        switch.on = True

    patch_function(module.BaseLoader, "__init__", init)
