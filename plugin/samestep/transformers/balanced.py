"""What balanced batches need from a Trainer: a loss that is divided by the whole step's labels, and its collator."""

import dis
import inspect
from collections.abc import Collection
from typing import Any

import torch
import transformers

from samestep.errors import ConfigError
from samestep.hooks.borders import is_causal, pretrained_models
from samestep.transformers.packed import only_stacks

_COUNT = "num_items_in_batch"
_OWN_LOSS = f"Pass a compute_loss_func that divides the summed loss by {_COUNT}"


def check_loss(trainer: Any) -> None:
    args, models = trainer.args, pretrained_models(trainer.model)[:1]
    # transformers' other models take the count among their keyword arguments, and many of them ignore it.
    model_divides = trainer.model_accepts_loss_kwargs and all(model.can_generate() for model in models)
    model_divides = model_divides and not any(map(_takes_own_mean, [trainer.model, *models]))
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


def needs_no_collator(collator: Any, model: torch.nn.Module) -> bool:
    """Whether the loader's own layout does all that a collator would. Trainer's default for a tokenizer only pads."""
    if type(collator) is transformers.DataCollatorWithPadding:
        return is_causal(model) and collator.padding is True and not collator.pad_to_multiple_of
    return only_stacks(collator)


def check_collator(collator: Any) -> None:
    if getattr(collator, "padding", None) == "max_length":
        raise ConfigError(
            'With balance, a batch may hold many short rows, and padding="max_length" would make it far larger than '
            "any batch without balance. Give the collator padding=True, or turn balance off."
        )


def model_inputs(columns: Collection[str] | None, batch: dict[str, Any]) -> dict[str, Any]:
    """What `default_data_collator` would keep of a batch that the loader has laid out, and its position_ids."""
    used = {name: each for name, each in batch.items() if columns is None or name in (*columns, "position_ids")}
    kinds = torch.Tensor if columns is None else (torch.Tensor, list)
    for name, values in used.items():
        if isinstance(values, list) and any(isinstance(each, kinds) for each in values):
            raise ConfigError(
                f"The rows' {name!r} differ in shape, so they cannot be stacked for the model. Pass a data_collator "
                "that batches them, or remove the column."
            )
    return {name: each for name, each in used.items() if isinstance(each, torch.Tensor)}


def _takes_own_mean(module: torch.nn.Module) -> bool:
    """Whether `forward` makes a loss with torch's functions and not the count, as BART's does despite `**kwargs`."""
    for cls in type(module).__mro__:
        if code := getattr(inspect.unwrap(vars(cls).get("forward", object)), "__code__", None):
            names = {*code.co_names, *code.co_varnames, *(each for each in code.co_consts if isinstance(each, str))}
            if names & {_COUNT, "loss_function"}:
                return False
            if names & {"CrossEntropyLoss", "cross_entropy"}:
                return True
    return False


def _ignores_count(compute_loss: Any) -> bool:
    """Whether a method never reads the count, neither by its name nor in `*args` or `**kwargs`."""
    function = inspect.unwrap(compute_loss)
    parameters = inspect.getfullargspec(function)
    names = {_COUNT, parameters.varargs, parameters.varkw} - {None}
    read = (each.argval for each in dis.get_instructions(function) if "LOAD" in each.opname)
    return not any(name in names for each in read for name in (each if isinstance(each, tuple) else [each]))
