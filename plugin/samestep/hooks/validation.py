"""The loss on each source's validation data.

A model gives a batch's mean loss. So no batch here mixes rows with padding, and each is weighted by its labels.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch

from samestep.errors import ConfigError
from samestep.hooks.borders import is_causal, pretrained_models, requires_borders, watch_forward
from samestep.loader.base import BaseLoader
from samestep.loader.losses import Totals, is_tokens, means
from samestep.order.keys import key
from samestep.rows.collate import AfterCollate, collate
from samestep.rows.joining import padded_batch
from samestep.rows.labels import IGNORED_LABEL, collate_checked, with_labels
from samestep.rows.nested import move
from samestep.rows.tokens import TOKENS
from samestep.runtime.seeding import borrowing_call, seeded_call

NO_VALIDATION = 'Give a source "holdout" rows or its own "validation" data'

type LossFn = Callable[[Any], Any]


def validation_losses(
    loader: BaseLoader, model: Any, loss_fn: LossFn | None, device: torch.device, micro_batch_size: int | None
) -> dict[str, float]:
    """Each source's mean loss over its labels and all ranks. The model's mode and the random generators are kept."""

    def totals(source: BaseLoader) -> Totals:
        own = np.zeros(2)
        with closing(source):
            with rows_of(source) as collated:
                for rows in source:
                    # A rank that has only padding runs the model too, since ZeRO-3 and FSDP need all ranks.
                    real = sum(name is not None for name in source.sources)
                    batch = collated(rows[: real or 1], source.position)
                    labels = count_labels(model, batch, real) if real else 0
                    batch = move(batch, device)
                    loss = _mean_loss(loss_fn(batch) if loss_fn else _forward(model, batch))
                    own += (loss * labels, labels) if labels else 0
            return sum_over_ranks(source, own)

    def run() -> dict[str, float]:
        sources = loader.validation(micro_batch_size)  # None are left if a revision has removed their files.
        return means(list(sources), np.array([totals(source) for source in sources.values()]))

    if not loader.has_validation:
        raise ConfigError(f"There is no validation data. {NO_VALIDATION}.")
    if requires_borders(loader):
        watch_forward(model)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            return borrowing_call(run)
    finally:
        for module, was_training in modes:  # From the outside in, so that a frozen part stays in its own mode.
            if module.training != was_training:
                module.train(was_training)


@contextmanager
def rows_of(loader: BaseLoader) -> Iterator[Callable[[list[Any], int], Any]]:
    """Meanwhile the loader gives lists of rows. The function makes a batch of some rows, seeded by a position."""
    collate_fn, around, balance, device = loader.collate_fn, loader.around, loader.balance, loader.device

    def collated(rows: list[Any], position: int) -> Any:
        if balance and not loader.pack and (collate_fn is None or isinstance(collate_fn, AfterCollate)):
            batch = padded_batch(collate(rows))
            return collate_fn.finish(batch) if collate_fn else batch
        if collate_fn:
            return seeded_call(key("evaluation", position), collate_checked, collate_fn, rows, loader.pack)
        return with_labels(collate(rows))

    loader.change_settings(collate_fn=list, balance=None)
    loader.around = loader.device = None
    try:
        yield collated
    finally:
        loader.change_settings(collate_fn=collate_fn, balance=balance)
        loader.around, loader.device = around, device


def sum_over_ranks(loader: BaseLoader, own: Totals) -> Totals:
    total: Totals = np.sum(loader.exchange.all_gather(own.tolist()), axis=0)
    return total


def count_labels(model: Any, batch: Any, samples: int) -> int:
    """How many terms the batch's mean loss has: its label tokens, or else its samples."""
    ids, labels = _ids_and_labels(batch)
    if not is_tokens(labels):
        return samples
    return int(((labels[:, 1:] if shifts_labels(model, ids, labels) else labels) != IGNORED_LABEL).sum())


def shifts_labels(model: Any, ids: Any, labels: torch.Tensor) -> bool:
    """Whether each place predicts the next place's label. Labels that merely repeat the input must be shifted."""
    if pretrained_models(model):
        return is_causal(model)
    return getattr(ids, "shape", None) == labels.shape and bool(((labels == ids) | (labels == IGNORED_LABEL)).all())


def _ids_and_labels(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, Mapping):
        return (batch[0], batch[-1]) if isinstance(batch, tuple | list) and batch else (None, None)
    ids, mask = batch.get(TOKENS), batch.get("attention_mask")
    if "labels" in batch or "label" in batch or not isinstance(ids, torch.Tensor):
        return ids, batch.get("labels")
    is_padded = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
    return ids, ids.masked_fill(mask == 0, IGNORED_LABEL) if is_padded else ids  # type: ignore[arg-type]


def _forward(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _mean_loss(output: Any) -> float:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple):
        loss = next((each for each in loss if getattr(each, "ndim", None) == 0), None)
    if isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        return float(loss)
    raise ConfigError(
        f"evaluate() needs each batch's mean loss, and found none in the {type(output).__name__} that it got. Pass "
        "loss_fn, a function that takes a batch, runs the model and returns the mean loss over the batch's labels."
    )
