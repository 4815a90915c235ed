"""Evaluates a model on the validation data of an accelerator's loader."""

from typing import Any

from samestep.errors import ConfigError
from samestep.hooks.validation import NO_VALIDATION, LossFn, validation_losses
from samestep.loader.base import BaseLoader


def evaluate(
    accelerator: Any,
    model: Any,
    loss_fn: LossFn | None = None,
    *,
    micro_batch_size: int | None = None,
    loader: BaseLoader | None = None,
) -> dict[str, float]:
    """The mean loss over each source's validation labels, which also goes to the trackers. Call it on all ranks.

    `loss_fn(batch)` runs the model and gives the batch's mean loss. The default is `model(**batch).loss`. `loader` is
    the training loader, and is needed only if several prepared loaders have validation data.
    """
    states = getattr(accelerator, "samestep_states", None)
    found = [tied for tied in (states.validating if states else ()) if loader in (None, tied.loader)]
    if not states or not found:
        raise ConfigError(f"No prepared loader has validation data. {NO_VALIDATION}, and prepare() its loader.")
    if len(found) > 1:
        raise ConfigError(f"{len(found)} prepared loaders have validation data. Say which one with loader=.")
    states.before_epoch(found[0])  # The held-out rows are in the state, which load_state() may have kept for it.
    loader = found[0].loader
    losses = validation_losses(loader, model, loss_fn, accelerator.device, micro_batch_size)
    step = found[0].steps_before + loader.step  # Trackers may drop a step that is lower than an earlier one.
    accelerator.log({f"validation/{name}/loss": loss for name, loss in losses.items()}, step=step)
    return losses
