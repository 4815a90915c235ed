"""Turns a loader's batches of tokens into those that Megatron's `get_batch` expects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samestep.errors import DataError
from samestep.hooks.gpt_batches import Array, BatchForm, next_tokens
from samestep.rows.labels import IGNORED_LABEL, MASKS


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
