"""What TRL's trainers need beyond Trainer's hook. They insist on a `datasets` object, and tokenize it at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import Any

from torch.utils.data import IterableDataset

from samestep.config.model import Config
from samestep.errors import ConfigError
from samestep.loader.base import BaseLoader
from samestep.order.weights import Mix
from samestep.sources import Stream

_PREPARATION = {
    "chat_template_path": (None, 'Set "chat_template" in the samestep config'),
    "eos_token": (None, "Save the tokenizer with that eos_token"),
    "dataset_text_field": ("text", 'Set the source\'s "text_column"'),
    "completion_only_loss": (None, 'Set "train_on" in the samestep config'),
}
"""Options of SFTConfig for TRL's own tokenizing, each with its default and with what to do instead."""


def trl_classes(trainer: Any) -> set[str]:
    """The names of TRL's classes among a trainer's bases. None count if they come before samestep's.

    That is so under `samestep run`, where TRL's constructor has prepared the data before the mixin's is called.
    """
    bases = dropwhile(lambda cls: not cls.__module__.startswith("samestep."), type(trainer).__mro__)
    return {cls.__name__ for cls in bases if cls.__module__.startswith("trl.")}


def is_ours(data: Any) -> bool:
    return isinstance(data, Stream | Mix | BaseLoader)


@contextmanager
def any_template(config: Config, args: Any) -> Iterator[None]:
    """With `assistant_only_loss`, the constructor refuses templates that TRL has no patch for. samestep needs none."""
    if not (config.tokenizer and getattr(args, "assistant_only_loss", False)):
        yield
        return
    args.assistant_only_loss = False
    try:
        yield
    finally:
        args.assistant_only_loss = True


def stand_in(trainer: Any, config: Config, given: dict[str, Any]) -> Any:
    """A data set for the constructor to look at, where samestep has the training data. `given` are its arguments."""
    data, args, name = given.get("train_dataset"), given.get("args"), type(trainer).__name__
    if "SFTTrainer" not in trl_classes(trainer):
        if used := [key for key in ("data", "tokenizer", "pack") if getattr(config, key)]:
            raise ConfigError(f"{name} prepares its own data. Remove {used[0]!r} from the config; pass train_dataset.")
        if isinstance(data, IterableDataset) and hasattr(args, "steps_per_generation"):
            raise ConfigError(
                f"{name} repeats a stream's prompts in groups that depend on the batch sizes, so samestep cannot "
                "resume it. Load train_dataset without streaming=True."
            )
        return None
    if not (config.data or config.tokenizer or is_ours(data)):
        return None
    unused = {key: remedy for key, (usual, remedy) in _PREPARATION.items() if getattr(args, key, usual) != usual}
    if getattr(args, "completion_only_loss", None):
        del unused["completion_only_loss"]  # It asks for what samestep does anyway.
    if getattr(args, "packing", False) and not (config.pack or getattr(data, "pack", None)):
        unused["packing"] = 'Set "pack" in the samestep config'
    if given.get("formatting_func"):
        unused["formatting_func"] = "Format the rows in a map of the data set"
    for key, remedy in unused.items():
        raise ConfigError(
            f"samestep prepares the data of this {name}, so {key} would have no effect. {remedy} instead."
        )
    from datasets import Dataset

    return Dataset.from_list([{"messages": [{"role": role, "content": ""} for role in ("user", "assistant")]}])
