"""Turns a config, a script's data and a framework's batch sizes into a loader. Every hook goes through here."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.foreign import prepare
from samestep.foreign.adapters import loader_adapter
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.order.mixing import mix
from samestep.runtime.topology import Topology
from samestep.transforms.tokenizing import tokenize

_FOR_HOOKS = {"start_position", "batch_size_schedule"}


def build_loader(
    config: Config,
    data: Any,
    *,
    micro_batch_size: int | None,
    grad_accum_steps: int,
    topology: Topology,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> BaseLoader:
    """The loader for a training run.

    The config's `data` comes first. Otherwise `data` is used: a data set, a DataLoader or a samestep loader.
    `defaults` are the framework's values for options, such as its seed; the config overrides them.
    """
    options = {name: getattr(config, name) for name in config.model_fields_set - _FOR_HOOKS}
    options = {name: value for name, value in options.items() if value is not None}
    shared = {"grad_accum_steps": grad_accum_steps, "topology": topology}
    if config.data is None and (isinstance(data, BaseLoader | DataLoader) or loader_adapter(data)):
        if not isinstance(data, BaseLoader):
            data = prepare(data, **_arguments(prepare, options, defaults, "a DataLoader"), **shared)  # type: ignore[arg-type]
        elif options:
            raise ConfigError(
                f"The config sets {sorted(options)}, but the script's data is a finished samestep loader. "
                "Set these options where the loader is built, or pass the data set itself."
            )
        data.configure(micro_batch_size=micro_batch_size, grad_accum_steps=grad_accum_steps, topology=topology)
        return data  # type: ignore[no-any-return]
    if micro_batch_size is None:
        raise ConfigError("A data set needs a micro-batch size, and the framework has none. Set it there.")
    options = {name: value for name, value in options.items() if name not in ("data", "tokenizer")}
    arguments = _arguments(Loader, options, defaults, "a data set")
    return Loader(_data(config, data), micro_batch_size, collate_fn=collate_fn, **arguments, **shared)  # type: ignore[arg-type]


def _data(config: Config, own: Any) -> Any:
    def tokenized(data: Any, column: str) -> Any:
        return tokenize(data, config.tokenizer, column=column) if config.tokenizer else data

    if config.data is None:
        if own is None:
            raise ConfigError('There is no data: the script passes none, and the "samestep" section has no "data".')
        return tokenized(own, "text")
    sources = {}
    for name, entry in config.data.items():
        if config.tokenizer and config.pack and not hasattr(entry, "columns"):
            # Only the text is trained on, so no other column is read, and none can stop the run.
            entry = entry.model_copy(update={"columns": [entry.text_column]})
        sources[name] = tokenized(entry, entry.text_column), entry.weight
    return mix(sources) if len(sources) > 1 else next(iter(sources.values()))[0]


def _arguments(
    target: Callable[..., Any], options: dict[str, Any], defaults: Mapping[str, Any] | None, what: str
) -> dict[str, Any]:
    accepted = inspect.signature(target).parameters
    if unused := sorted(set(options) - set(accepted)):
        raise ConfigError(f"The config sets {unused}, which has no effect on {what}. Remove it from the config.")
    return {name: value for name, value in {**(defaults or {}), **options}.items() if name in accepted}
