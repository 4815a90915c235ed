"""Turns a config, a script's data and a framework's batch sizes into a loader. Every hook goes through here."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

from torch.utils.data import DataLoader

from samestep.config.model import Config
from samestep.config.source import SourceConfig
from samestep.errors import ConfigError
from samestep.feeds.stream.reading import Deferred
from samestep.foreign import prepare
from samestep.foreign.adapters import loader_adapter
from samestep.loader.base import BaseLoader
from samestep.loader.loader import Loader
from samestep.loader.validation import by_source
from samestep.runtime.faults import retry_limit
from samestep.runtime.settings import Settings
from samestep.runtime.topology import Topology
from samestep.transforms.named import make_transform
from samestep.transforms.text import CheckIds
from samestep.transforms.tokenizing import Tokenized
from samestep.transforms.transform import Transformed

_FOR_HOOKS = {"start_position", "afresh_at_step", "batch_size_schedule"}
_FOR_DATA = {"data", "tokenizer", "chat_template", "train_on", "temperature"}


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
    options = {name: value for name, value in options.items() if name not in _FOR_DATA}
    arguments = _arguments(Loader, options, defaults, "a data set")
    arguments |= _validation(config)
    with retry_limit(config.read_retries):
        data = _data(config, data)
    return Loader(data, micro_batch_size, collate_fn=collate_fn, **arguments, **shared)  # type: ignore[arg-type]


def tokenized(config: Config, data: Any, entry: SourceConfig | None = None) -> Tokenized:
    """`data` through the config's tokenizer. What an `entry` of the config's data sets comes first."""
    own = entry or SourceConfig(path="")
    train_on, template = own.train_on or config.train_on, own.chat_template or config.chat_template
    return Tokenized(data, config.tokenizer, own.text_column, train_on, template, own.vocab_size)


def _data(config: Config, own: Any) -> Any:
    for part in (config, *(config.data or {}).values()):
        if not config.tokenizer and (unused := part.model_fields_set & {"chat_template", "train_on"}):
            raise ConfigError(f'The config sets {min(unused)!r}, which has no effect without a "tokenizer". Add one.')
    if config.data is None:
        if own is None:
            raise ConfigError('There is no data: the script passes none, and the "samestep" section has no "data".')
        return tokenized(config, own) if config.tokenizer else own
    if len(config.data) == 1:
        return _source(config, *config.data.values())
    return config.mix(lambda entry: Deferred(partial(_source, config, entry)))


def _validation(config: Config) -> dict[str, Any]:
    """The loader's `holdout` and `validation`, from the entries of the config's data."""
    entries = config.data or {}
    if not any(entry.holdout is not None or entry.validation for entry in entries.values()):
        return {}
    holdout, validation = by_source("holdout", config.holdout, list(entries)), {}
    for name, entry in entries.items():
        if entry.validation:
            validation[name] = Deferred(partial(_source, config, entry.for_validation()))
        if entry.validation or entry.holdout is not None:
            holdout[name] = entry.holdout or 0
    if len(entries) == 1:
        return {"holdout": sum(holdout.values()), "validation": next(iter(validation.values()), None)}
    return {"holdout": holdout, "validation": validation}


def _source(config: Config, entry: SourceConfig) -> Any:
    offered = {"tokenizer": config.tokenizer, "column": entry.text_column, "vocab_size": entry.vocab_size}
    steps = [make_transform(each["name"], _without(each, "name"), offered) for each in entry.transforms]

    def opened(data: Any) -> Any:
        data = reduce(Transformed, steps, data)
        if config.tokenizer and not any("tokenizer" in step.identity() for step in steps):
            return tokenized(config, data, entry)
        return Transformed(data, CheckIds(entry.vocab_size)) if entry.vocab_size and entry.path != "tokens" else data

    def content(data: Any) -> Any:
        return data.content(Settings(read_retries=config.read_retries)) if isinstance(data, Tokenized) else None

    reads_all = entry.path == "tokens" or any(step.reads_other_columns for step in steps)
    if reads_all or not (config.tokenizer and config.pack) or hasattr(entry, "columns"):
        return opened(entry)
    # Of plain text, only the text is trained on. So no other column is read, and none can stop the run.
    missing = None
    try:
        text = opened(entry.model_copy(update={"columns": [entry.text_column or "text"]}))
        if not ((found := content(text)) and found.is_chat):
            return text
    except ConfigError as error:
        missing = error
    whole = opened(entry)
    if missing and isinstance(whole, Tokenized) and not content(whole):
        raise missing
    return whole


def _without(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {each: value for each, value in values.items() if each != name}


def _arguments(
    target: Callable[..., Any], options: dict[str, Any], defaults: Mapping[str, Any] | None, what: str
) -> dict[str, Any]:
    accepted = inspect.signature(target).parameters
    if unused := sorted(set(options) - set(accepted)):
        raise ConfigError(f"The config sets {unused}, which has no effect on {what}. Remove it from the config.")
    return {name: value for name, value in {**(defaults or {}), **options}.items() if name in accepted}
