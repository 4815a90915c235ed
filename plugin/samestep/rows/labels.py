"""Carries the rows' loss masks into a batch's `labels`, whichever function made the batch."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from samestep.errors import ConfigError, DataError
from samestep.order.packing import Pack
from samestep.rows.borders import check_borders

IGNORED_LABEL = -100
MASKS = ("assistant_masks", "completion_mask", "loss_mask")
"""Columns with one number per token, which is 0 where that token is not to be predicted."""


def with_labels(batch: Any) -> Any:
    """A default batch, with its masks applied to its `labels`, or else to a copy of its `input_ids`."""
    if not _has_mask(batch):
        return batch
    if all(isinstance(batch[name], torch.Tensor) for name in ("input_ids", "labels", *MASKS) if name in batch):
        labels = _labels(batch) if batch["input_ids"].ndim > 1 else None
        return batch if labels is None else batch | {"labels": labels}
    names = [name for name in ("input_ids", "labels", "attention_mask", *MASKS) if name in batch]
    rows = [_labels({name: batch[name][number] for name in names}) for number in range(len(batch["input_ids"]))]
    found = [labels for labels in rows if labels is not None]
    if len(found) < len(rows):
        return batch
    return batch | {"labels": torch.stack(found) if len({labels.shape for labels in found}) == 1 else found}


def collate_checked(collate_fn: Any, rows: list[Any], pack: Pack | None = None) -> Any:
    """`collate_fn(rows)`, held to the rows' loss masks and, if they are packed, to their documents' borders."""
    # What is wanted is copied first, because a collate_fn may change its rows.
    if pack is None:
        if not any(map(_has_mask, rows)) or not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
            return collate_fn(rows)
        wanted = [(_tensor(row["input_ids"]).clone(), each) for row in rows if (each := _labels(row)) is not None]
        if len(wanted) < len(rows) or wanted[0][0].ndim != 1:
            return collate_fn(rows)
        return _with_wanted(collate_fn(rows), wanted, masked=True)
    masked = not rows[0].keys().isdisjoint(MASKS)
    names = pack.column, "labels", "position_ids"
    tokens, labels, positions = (torch.stack([row[name] for row in rows]) for name in names)
    batch = collate_fn(rows)
    if pack.require_borders:
        check_borders(positions, batch)
    if isinstance(batch, Mapping) and isinstance(made := batch.get("labels"), torch.Tensor) and made.equal(labels):
        return batch
    return _with_wanted(batch, list(zip(tokens, labels, strict=True)), masked=masked)


def _with_wanted(batch: Any, wanted: list[tuple[torch.Tensor, torch.Tensor]], *, masked: bool) -> Any:
    """Collators often drop the masks, or make new labels from the tokens. `wanted` has each row's tokens and labels."""
    if not isinstance(batch, MutableMapping) or not (masked or "labels" in batch):
        return batch
    if (labels := _placed(wanted, batch)) is not None:
        batch["labels"] = labels
    elif masked and isinstance(made := batch.get("labels"), torch.Tensor) and not any(name in batch for name in MASKS):
        counted, allowed = _count(made), sum(_count(labels) for _, labels in wanted)
        if counted > allowed:
            raise ConfigError(
                f"The collator made {counted} labels, but the rows' loss masks allow {allowed}, and samestep cannot "
                f"tell which to take out. In the collator, set the labels to {IGNORED_LABEL} where the mask is 0, or "
                "pass the mask on under its name."
            )
    return batch


def _has_mask(columns: Any) -> bool:
    return isinstance(columns, Mapping) and "input_ids" in columns and not columns.keys().isdisjoint(MASKS)


def _labels(columns: Mapping[str, Any]) -> torch.Tensor | None:
    """The masked labels of a row or a batch. None if its labels are no token ids, such as a class or a score."""
    own = columns.get("labels")
    given = columns["input_ids"] if own is None else own
    if isinstance(given, str) or (labels := _tensor(given)).is_floating_point():
        return None
    if labels.ndim != _tensor(columns["input_ids"]).ndim:
        return None
    labels = labels.to(torch.int64, copy=True)
    for name in (*MASKS, "attention_mask") if own is None else MASKS:
        if columns.get(name) is not None:
            mask = _tensor(columns[name])
            if mask.shape != labels.shape:
                raise DataError(
                    f"The mask {name!r} has the shape {list(mask.shape)}, but the tokens that it masks have "
                    f"{list(labels.shape)}. Give it one number per token, or rename the column if it is no mask."
                )
            labels[mask == 0] = IGNORED_LABEL
    return labels


def _placed(wanted: list[tuple[torch.Tensor, torch.Tensor]], batch: Mapping[str, Any]) -> torch.Tensor | None:
    """The batch's labels with the rows' masks. None unless the collator only padded, cut, framed or joined the rows."""
    tokens, made = batch.get("input_ids"), batch.get("labels")
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2:
        return None
    if made is not None and (not isinstance(made, torch.Tensor) or made.shape != tokens.shape):
        return None
    if len(tokens) == 1:
        wanted = [(torch.cat([ids for ids, _ in wanted]), torch.cat([labels for _, labels in wanted]))]
    if len(wanted) != len(tokens) or any(ids.shape != labels.shape for ids, labels in wanted):
        return None
    result = torch.full_like(tokens, IGNORED_LABEL, dtype=torch.int64)
    inside = torch.zeros_like(tokens, dtype=torch.bool)
    for number, (ids, labels) in enumerate(wanted):
        if (found := next(_places(ids.long(), tokens[number].long()), None)) is None:
            return None
        own, there = found
        result[number, there], inside[number, there] = labels[own], True
    if made is None:
        return result
    # Labels that the collator has shifted or drawn no longer describe the token at their own place.
    unmoved = (made == result) | (made == tokens) | (made < 0)
    # Around the row, the labels are the collator's own affair: an end token that it adds is meant to be learnt.
    return made.masked_fill(inside & (result < 0) & (made >= 0), IGNORED_LABEL) if unmoved[result >= 0].all() else None


def _places(ids: torch.Tensor, tokens: torch.Tensor) -> Iterator[tuple[slice, slice]]:
    """The parts of a row's ids and of a batch's row that agree. Either may be cut or padded, on either side."""
    length = min(len(ids), len(tokens))
    ends = [(end, end) for end in (slice(length), slice(-length, None))]
    starts = (tokens[: len(tokens) - length + 1] == ids[0]).nonzero().flatten().tolist() if length else []
    framed = [(slice(length), slice(start, start + length)) for start in starts]
    return ((own, there) for own, there in ends + framed if ids[own].equal(tokens[there]))


def _count(labels: torch.Tensor) -> int:
    return int((labels >= 0).sum())


def _tensor(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    try:
        tensor = torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise DataError(f"Tokens, labels and loss masks must be numbers, but a row has {values!r:.100}.") from None
    return tensor if tensor.numel() else tensor.long()
