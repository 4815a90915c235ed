"""Turns rows of tokens into the batch that Megatron's `get_batch` expects, as `GPTDataset` does for one sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.errors import DataError
from samestep.rows.labels import IGNORED_LABEL, MASKS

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


@dataclass(frozen=True)
class TokenRows:
    """Converts a loader's batches of token rows. Batches of any other kind pass unchanged."""

    form: BatchForm
    vocab_size: int
    packed_column: str | None

    def __call__(self, batch: Any) -> Any:
        columns = {"input_ids": batch} if isinstance(batch, torch.Tensor) else batch
        if not isinstance(columns, Mapping) or (name := self._token_column(columns)) is None:
            return batch
        text = self._checked(name, columns[name])
        aligned = {
            key: value.numpy()
            for key, value in columns.items()
            if key != name and isinstance(value, torch.Tensor) and value.shape == text.shape
        }
        if misfits := [key for key in ("labels", *MASKS) if key in columns and key not in aligned]:
            raise DataError(
                f"The column {misfits[0]!r} says which tokens to train on, so it needs one number for each of the "
                f"{text.shape[1]} ids in {name!r}, not shifted. Give it those, or remove the column."
            )
        starts = aligned.pop("position_ids") == 0 if "position_ids" in aligned else None
        if starts is not None and self.packed_column is None:
            starts[:, 1:] |= text[:, :-1] == self.form.eod
        result = self.form.batch(text, starts)
        length = self.form.sequence_length
        labels, loss_mask = result["labels"].numpy(), result["loss_mask"].numpy()
        # As in transformers, these columns describe the token at their own place, so they move with the labels.
        if "labels" in aligned:
            own = next_tokens(aligned.pop("labels"), length, IGNORED_LABEL)
            counted = (own != IGNORED_LABEL) & (own != self.form.pad)
            np.copyto(labels, own, where=counted)
            loss_mask *= counted
        for key in ("attention_mask", *MASKS):
            if key in aligned:
                weights = (aligned.pop(key) if key == "attention_mask" else aligned[key])[:, 1:]
                loss_mask[:, : weights.shape[1]] *= weights
        return {key: torch.from_numpy(value[:, :length].copy()) for key, value in aligned.items()} | result

    def _token_column(self, columns: Mapping[str, Any]) -> str | None:
        if self.packed_column is not None:
            return self.packed_column
        if "tokens" in columns and "labels" in columns:
            return None
        return next((name for name in ("input_ids", "tokens") if name in columns), None)

    def _checked(self, name: str, rows: Any) -> Array:
        length = self.form.sequence_length
        if not isinstance(rows, torch.Tensor) or rows.ndim != 2 or rows.shape[1] not in (length, length + 1):
            found = sorted({tuple(getattr(row, "shape", ())) for row in rows})
            raise DataError(
                f"With --seq-length {length}, each row of {name!r} must hold {length + 1} or {length} token ids, but "
                f'this batch has rows of the shapes {found}. Pack the rows: "pack": {{"seq_length": {length}}}.'
            )
        text: Array = rows.numpy()
        if text.dtype.kind not in "iu":
            raise DataError(f"Token ids must be whole numbers, but {name!r} holds {text.dtype}. Cast the column.")
        # With tensor parallelism, Megatron's embedding would turn such a token into zeros without a word.
        if (outside := (text >= self.vocab_size) | ((text < 0) & (text != self.form.pad))).any():
            raise DataError(
                f"{name!r} holds the token id {text[outside][0]}, but the model's vocabulary has {self.vocab_size} "
                "entries. Give Megatron the tokenizer, or the --vocab-size, that the data was tokenized with."
            )
        return text
