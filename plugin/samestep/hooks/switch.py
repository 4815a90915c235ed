"""Under `samestep run`, stops a script that would train without samestep."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import ConfigError
from samestep.imports import patch_function


@dataclass
class Switch:
    """Whether the plugin is on. The frameworks' patches share one."""

    config: Path | None = None
    """The file of `--config`. It is read when a framework needs it, because reading it imports torch."""
    on: bool = False
    """True once a framework has taken the options, or the script has built a samestep loader itself."""
    driven: bool = False
    """True once a Trainer has taken the options. The engine and the accelerator that it drives then need no data."""
    accelerated: bool = False
    """True once an accelerator has been prepared. It gives its DeepSpeed engine no data either."""

    def require_on(self, event: str) -> None:
        if self.on:
            return
        if self.config:
            raise ConfigError(
                f"{event}, but samestep is not switched on: --config applies to a Trainer, to deepspeed.initialize() "
                "and to the first DataLoader in accelerator.prepare(), and the script has reached none of them. In "
                "any other script, build a samestep.Loader."
            )
        raise ConfigError(
            f'{event}, but samestep is not switched on: no DeepSpeed config with a "samestep" section has reached '
            'deepspeed.initialize() or a Trainer. Add "samestep": {} to that config, or put the options in a file and '
            "start the script with `samestep run --config FILE`."
        )

    def with_section(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """A DeepSpeed config, with the options of `--config` as its section."""
        from samestep.config.model import SECTION, parse_config, read_config

        if self.config is None:
            return document
        config = read_config(self.config)
        if SECTION in document and parse_config(document[SECTION]) != config:
            raise ConfigError(f"The script has samestep options of its own, which differ from {self.config}. Keep one.")
        return {**document, SECTION: config}


def watch_optimizers(module: Any, switch: Switch) -> None:
    module.register_optimizer_step_pre_hook(lambda *_: switch.require_on("The script takes an optimizer step"))


def watch_loaders(module: Any, switch: Switch) -> None:
    def init(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        switch.on = True

    patch_function(module.BaseLoader, "__init__", init)
