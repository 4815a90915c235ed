"""Checks that a `collate_fn` keeps the documents of packed samples apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from samestep.errors import ConfigError

_REMEDY = "Leave the collator out: packed samples need none."


def borders_lost(cause: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so the documents of a packed sample would attend to each other. {remedy} To allow it, set "
        'require_borders=False in Pack(), or "require_borders": false in the config\'s "pack".'
    )


def check_borders(positions: torch.Tensor, batch: Any) -> None:
    """Refuse a batch that misstates the borders. `positions` are those of its samples."""
    if not _has_tokens(batch):
        return
    found = batch.get("position_ids")
    if isinstance(found, torch.Tensor) and found.ndim == 2:
        if len(found) == 1:
            positions = positions.view(1, -1)
        width = min(found.shape[1], positions.shape[1])  # The collator may have padded or cut the samples.
        if len(found) != len(positions) or found[:, :width][positions[:, :width] == 0].any():
            raise borders_lost("The collator replaces position_ids", _REMEDY)
    if getattr(batch.get("attention_mask"), "ndim", None) == 2:
        raise borders_lost("The collator adds an attention_mask, which makes models ignore position_ids", _REMEDY)


@dataclass(frozen=True)
class KeepsPositions:
    """A `collate_fn` whose batches go to a model that needs position_ids."""

    collate_fn: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        batch = self.collate_fn(samples)
        if _has_tokens(batch) and "position_ids" not in batch:
            raise borders_lost("The collator drops position_ids", _REMEDY)
        return batch


def _has_tokens(batch: Any) -> bool:
    """Only a batch in transformers' form is checked; any other may mark its borders in a way of its own."""
    return isinstance(batch, Mapping) and "input_ids" in batch
