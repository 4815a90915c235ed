"""What balancing needs from the model and from the training script."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from samestep.errors import ConfigError
from samestep.hooks.borders import pretrained_models, uses_flash, watch_forward, why_no_borders
from samestep.loader.base import BaseLoader
from samestep.rows.joining import USE_PADDED

_joining: WeakSet[BaseLoader] = WeakSet()
_guarded: WeakSet[Any] = WeakSet()


def fit_to_models(loader: BaseLoader, modules: Sequence[torch.nn.Module], may_join: bool, drops_mask: bool) -> None:
    """Tell a loader the model's width and the layout that suits it, and refuse a layout that it cannot take.

    `may_join` is false where nothing is known about the batches of the `collate_fn`. `drops_mask` is true under context
    parallelism.
    """
    if not (loader.collates_rows and modules):
        return
    models = [model for module in modules for model in pretrained_models(module)[:1]]
    joins = may_join and not drops_mask and len(models) == len(modules) and all(map(_gains_from_joining, models))
    loader.suit_model(_hidden_size(modules[0]), "flat" if joins else "padded")
    if not loader.balance or loader.pack:
        return
    causes = ["Context parallelism drops the attention mask"] * drops_mask + list(map(why_no_borders, models))
    cause, is_flat = next(filter(None, causes), None), loader.balance.layout == "flat" or joins
    if cause and is_flat:
        raise ConfigError(f'{cause}, so the rows that the layout "flat" joins would attend to each other. {USE_PADDED}')
    for module in () if cause else modules:
        watch_forward(module)  # Under "padded" too, a row may hold several documents, or a collate_fn may join rows.
    if is_flat:
        _joining.add(loader)
        for model in {each for module in modules for each in pretrained_models(module)}.difference(_guarded):
            _guarded.add(model)
            model.register_forward_pre_hook(_require_borders, with_kwargs=True)


def require_loss_weight(loader: BaseLoader, backward: str) -> None:
    """Call this once a script has a loss to train on. `backward` is the call to which it gives that loss."""
    if loader.balance and not loader.loss_weight_was_asked:
        raise ConfigError(
            "With balance, batches differ in their number of labels, but the script weighs them all alike, which "
            f"would favour some tokens. Write {backward}(loss * loader.loss_weight), where loss is the mean over the "
            "batch's labels, in place of any weighing of your own."
        )


def _require_borders(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse to train on a flat batch whose borders the script does not let the model see."""
    shape = getattr(args[0] if args else kwargs.get("input_ids"), "shape", None)
    if len(args) > 1 or not (shape and torch.is_grad_enabled() and any(shape == it.joined_shape for it in _joining)):
        return
    mask = kwargs.get("attention_mask")
    if kwargs.get("cu_seq_lens_q") is not None or (mask is not None and getattr(mask, "ndim", None) != 2):
        return  # The script marks the borders itself.
    hidden = not uses_flash(model) and (mask is not None or kwargs.get("use_cache"))
    if hidden or kwargs.get("position_ids") is None:
        raise ConfigError(
            'The layout "flat" has joined several rows, which would attend to each other unless the model gets their '
            f"position_ids, with no attention_mask and no cache. Call model(**batch), or else: {USE_PADDED}"
        )


def _hidden_size(module: torch.nn.Module) -> int | None:
    for model in pretrained_models(module)[:1]:
        if isinstance(width := getattr(model.config.get_text_config(), "hidden_size", None), int):
            return width
    return max((each.embedding_dim for each in module.modules() if isinstance(each, torch.nn.Embedding)), default=None)


def _gains_from_joining(model: Any) -> bool:
    """Other kinds of attention than flash work through the whole square of a joined row, and then mask most of it."""
    config = model.config
    is_text_decoder = model.can_generate() and not config.is_encoder_decoder and config.get_text_config() is config
    return bool(uses_flash(model) and is_text_decoder and not why_no_borders(model))
