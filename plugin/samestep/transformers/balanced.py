"""Checks that a Trainer divides the loss by the labels of the whole step, as balanced batches need."""

import dis
import inspect
from collections.abc import Collection
from typing import Any

import torch

from samestep.errors import ConfigError
from samestep.hooks.borders import pretrained_models

_COUNT = "num_items_in_batch"
_OWN_LOSS = f"Pass a compute_loss_func that divides the summed loss by {_COUNT}"


def check_loss(trainer: Any) -> None:
    args, models = trainer.args, pretrained_models(trainer.model)[:1]
    # transformers' other models take the count among their keyword arguments, and many of them ignore it.
    model_divides = trainer.model_accepts_loss_kwargs and all(model.can_generate() for model in models)
    if args.n_gpu > 1:
        cause, remedy = "nn.DataParallel cuts them up again", "Start one process per GPU, with torchrun"
    elif args.world_size > 1 and not args.average_tokens_across_devices:
        cause, remedy = "each rank counts only its own labels", "Set average_tokens_across_devices=True"
    elif _ignores_count(type(trainer).compute_loss):
        cause, remedy = f"{type(trainer).__name__}.compute_loss ignores {_COUNT}", f"{_OWN_LOSS} in its place"
    elif not (model_divides or trainer.compute_loss_func):
        cause, remedy = f"{type(trainer.model).__name__} may take the mean of each batch", _OWN_LOSS
    else:
        return
    raise ConfigError(
        f"With balance, batches differ in their number of labels, but {cause}, which would favour some tokens. "
        f"{remedy}, or turn balance off."
    )


def model_inputs(columns: Collection[str] | None, batch: dict[str, Any]) -> dict[str, Any]:
    """What `default_data_collator` would keep of a batch that the loader has laid out, and its position_ids."""
    tensors = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
    return {name: each for name, each in tensors.items() if columns is None or name in (*columns, "position_ids")}


def _ignores_count(compute_loss: Any) -> bool:
    """Whether a method never reads the count, neither by its name nor in `*args` or `**kwargs`."""
    function = inspect.unwrap(compute_loss)
    parameters = inspect.getfullargspec(function)
    names = {_COUNT, parameters.varargs, parameters.varkw} - {None}
    read = (each.argval for each in dis.get_instructions(function) if "LOAD" in each.opname)
    return not any(name in names for each in read for name in (each if isinstance(each, tuple) else [each]))
