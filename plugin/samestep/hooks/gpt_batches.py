"""Shapes rows of tokens as Megatron's `GPTDataset` does, for the Megatron hook and for that data set's adapter."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

NO_PAD = -1
"""What Megatron pads with when the tokenizer has no pad token of its own."""

Array = NDArray[Any]


@dataclass(frozen=True)
class BatchForm:
    """The settings that shape a batch, under the names that `GPTDatasetConfig` has for them."""

    sequence_length: int
    eod: int
    pad: int
    eod_mask_loss: bool
    reset_position_ids: bool
    reset_attention_mask: bool
    create_attention_mask: bool
    inter_document_masking: bool = False

    def batch(self, text: Array, starts: Array | None = None) -> dict[str, torch.Tensor]:
        """The batch of `text`, whose rows hold `sequence_length` tokens, or one more as the last label.

        `starts` is True at each document's first token. Without it, documents start after each `eod`.
        No tensor shares memory with another or with an earlier batch, because Megatron keeps and changes them.
        """
        tokens = text[:, : self.sequence_length].astype(np.int64)
        labels = next_tokens(text, self.sequence_length, self.pad)
        loss_mask = np.ones(tokens.shape, np.float32)
        if self.eod_mask_loss:
            loss_mask[tokens == self.eod] = 0
        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, **self._attention(tokens, starts)}
        may_hold_pad = self.pad >= 0 or text.dtype.kind != "u"
        if text.shape[1] == self.sequence_length or (may_hold_pad and (text == self.pad).any()):
            padded = labels == self.pad
            loss_mask[padded] = labels[padded] = tokens[tokens == self.pad] = 0
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _attention(self, tokens: Array, starts: Array | None) -> dict[str, Array]:
        columns = self._columns
        resets = self.reset_position_ids or self.inter_document_masking
        masks = self.create_attention_mask and not self.inter_document_masking
        first = np.zeros((len(tokens), 1), np.int64)  # Where each token's document starts.
        if resets or (masks and self.reset_attention_mask):
            if starts is None:
                starts = np.roll(tokens == self.eod, 1, axis=1)
            first = np.maximum.accumulate(starts[:, : len(columns)] * columns, axis=1)
        arrays = {"position_ids": columns - first if resets else columns[None].repeat(len(tokens), axis=0)}
        if masks and self.reset_attention_mask:
            arrays["attention_mask"] = (columns < first[:, None, :, None]) | self._future
        elif masks:
            arrays["attention_mask"] = self._future.repeat(len(tokens), axis=0)
        if self.inter_document_masking:
            borders = np.full((len(tokens), len(columns) + 1), len(columns), np.int32)
            borders[:, :-1] = np.sort(np.where(first == columns, columns, len(columns)))
            arrays.update(cu_seqlens=borders, max_seqlen=np.diff(borders).max(axis=1))
        return arrays

    @cached_property
    def _columns(self) -> Array:
        return np.arange(self.sequence_length, dtype=np.int64)

    @cached_property
    def _future(self) -> Array:
        return ~np.tri(self.sequence_length, dtype=bool)[None, None]


def next_tokens(rows: Array, length: int, missing: int) -> Array:
    """For each of the first `length` places, the value that follows it."""
    if rows.shape[1] > length:
        return rows[:, 1:].astype(np.int64)
    return np.concatenate([rows[:, 1:], np.full((len(rows), 1), missing)], axis=1, dtype=np.int64)
