"""Evaluates an engine on its loader's validation data."""

from functools import partial
from typing import Any

import torch.distributed as dist

from samestep.errors import ConfigError
from samestep.hooks.validation import LossFn, validation_losses
from samestep.loader.base import BaseLoader


def evaluate(engine: Any, loss_fn: LossFn | None = None, *, micro_batch_size: int | None = None) -> dict[str, float]:
    """The mean loss over each source's validation labels, which also goes to the monitor. Call it on all ranks.

    `loss_fn(batch)` runs the model and gives the batch's mean loss. The default is `engine(**batch).loss`.
    """
    loader = getattr(engine, "samestep_loader", None)
    if not isinstance(loader, BaseLoader):
        raise ConfigError("evaluate() needs an engine with a samestep loader. Use samestep.deepspeed.initialize().")
    if hasattr(engine.mpu, "initialize_sequence_parallel"):
        raise ConfigError(
            "Under Ulysses sequence parallelism, each batch must be cut up by DeepSpeed's adapter, which evaluate() "
            "does not do. Give the adapter the loaders of loader.validation(), in a loop of your own."
        )
    if engine.pipeline_parallelism and not loss_fn:
        loss_fn = partial(_pipeline_loss, engine)
    losses = validation_losses(loader, engine, loss_fn, engine.device, micro_batch_size)
    if engine.monitor.enabled and engine.global_rank == 0:
        events = [(f"Validation/{name}/loss", loss, engine.global_samples) for name, loss in losses.items()]
        engine.monitor.write_events(events)
    return losses


def _pipeline_loss(engine: Any, batch: Any) -> float | None:
    """One batch at a time, because the stages agree on one shape for all batches of a call."""
    enabled, engine.monitor.enabled = engine.monitor.enabled, False  # It would log each batch's loss.
    engine.reset_activation_shape()
    try:
        losses = engine.eval_batch(iter([batch]), reduce_output=None, bcast_loss=False, num_micro_batches=1)
    finally:
        engine.monitor.enabled = enabled
        engine.reset_activation_shape()
    box, grid = [float(losses[0]) if engine.is_last_stage() else None], engine.grid
    dist.broadcast_object_list(box, grid.stage_to_global(engine.num_stages - 1), grid.get_pipe_parallel_group())
    return box[0]
