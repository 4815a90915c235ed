"""Checks that a `collate_fn` keeps the documents of packed samples apart."""

from collections.abc import Mapping
from typing import Any

import torch

from samestep.errors import ConfigError


def borders_lost(cause: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so the documents of a packed sample would attend to each other. {remedy} To allow it, set "
        'require_borders=False in Pack(), or "require_borders": false in the config\'s "pack".'
    )


def check_borders(positions: torch.Tensor, batch: Any) -> None:
    """`positions` are those of the samples. A batch that is not in transformers' form is the script's own matter."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return
    remedy = "Leave the collator out: packed samples need none."
    if (found := batch.get("position_ids")) is None:
        raise borders_lost("The collator drops position_ids", remedy)
    if isinstance(found, torch.Tensor) and found.ndim == 2:
        if len(found) == 1:
            positions = positions.view(1, -1)
        width = min(found.shape[1], positions.shape[1])  # The collator may have padded or cut the samples.
        if len(found) != len(positions) or found[:, :width][positions[:, :width] == 0].any():
            raise borders_lost("The collator replaces position_ids", remedy)
    if getattr(batch.get("attention_mask"), "ndim", None) == 2:
        raise borders_lost("The collator adds an attention_mask, which makes models ignore position_ids", remedy)
