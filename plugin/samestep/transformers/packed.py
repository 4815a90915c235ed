"""Gives packed samples to a transformers model in the form in which attention stays within each document."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from samestep.batching.collate import collate
from samestep.errors import ConfigError


class PackedCollator:
    """A Trainer's collator, made fit for packed samples. Only `columns` are kept, if they are given."""

    def __init__(
        self, collator: Callable[[list[Any]], Any], columns: Collection[str] | None, *, caches: bool, flash: bool
    ) -> None:
        self._collator = collate if _only_pads_and_labels(collator) else collator
        self._columns, self._caches, self._flash = columns, caches, flash

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        if self._columns is not None:
            samples = [{name: each[name] for name in each if name in self._columns} for each in samples]
        # A model looks for borders in position_ids only if it has neither a padding mask nor a cache.
        batch = {
            name: each for name, each in self._collator(samples).items() if name != "attention_mask" or each.ndim > 2
        }
        if self._caches:
            batch["use_cache"] = False
        if "position_ids" in samples[0]:
            if "position_ids" not in batch:
                raise ConfigError(
                    "The data collator drops position_ids, which keep the documents of a packed sample apart. "
                    "Pass them on, or leave the collator out: packed samples need none."
                )
            if self._flash:
                batch |= _flash_borders(batch["position_ids"])
        return batch


def _only_pads_and_labels(collator: Any) -> bool:
    """Packing has done both, and such a collator's labels would reach across documents."""
    if type(collator) is transformers.DataCollatorForLanguageModeling:
        return not collator.mlm
    return collator is transformers.default_data_collator or type(collator) in (
        transformers.DefaultDataCollator,
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorWithFlattening,
        transformers.DataCollatorForSeq2Seq,
    )


def _flash_borders(position_ids: torch.Tensor) -> dict[str, Any]:
    """Flash attention finds the borders by itself only in a batch of one sample."""
    starts = (position_ids.flatten() == 0).nonzero().flatten()
    borders = torch.cat([starts, torch.tensor([position_ids.numel()])]).to(torch.int32)
    longest = int(borders.diff().max())
    return {"cu_seq_lens_q": borders, "cu_seq_lens_k": borders, "max_length_q": longest, "max_length_k": longest}
