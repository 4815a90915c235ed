"""The two layouts of a balanced batch of rows: joined into one row, or padded."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from samestep.errors import ConfigError
from samestep.order.arrays import Ints, offsets_of, ranges
from samestep.rows.collate import batch_dtype
from samestep.rows.labels import IGNORED_LABEL, MASKS
from samestep.rows.tokens import LABELLING, TOKENS, Array, joined, required, sums, widths_of

USE_PADDED = 'Use samestep.Balance(layout="padded"), or "balance": {"layout": "padded"} in the config.'


def flat_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch as one row, in the form of a packed sample. Columns that are not per token stay as they are."""
    columns, lengths = _token_columns(batch)
    starts = offsets_of(lengths)[:-1]
    columns.setdefault("position_ids", np.arange(lengths.sum()) - starts.repeat(lengths))
    if columns["position_ids"][starts].any():
        raise ConfigError(
            'The position_ids of a row do not start at 0, so under the layout "flat" it would attend to the row before '
            f"it. Leave the position_ids out, or else: {USE_PADDED}"
        )
    columns["labels"][starts] = IGNORED_LABEL
    return _with_columns(batch, columns, lambda name, values: values[None])


def flattened(batch: Any, rows: int) -> dict[str, Any]:
    """`flat_batch` of what a `collate_fn` has made of so many rows. It may have padded them, or joined them itself."""
    if not (isinstance(batch, Mapping) and TOKENS in batch):
        raise ConfigError(f'The layout "flat" needs a collate_fn that gives a dict with {TOKENS!r}. {USE_PADDED}')
    if len(batch[TOKENS]) < rows and "position_ids" not in batch:
        raise ConfigError(
            "The collate_fn joins the rows but gives no position_ids, so they would attend to each other. Leave it "
            'out: the layout "flat" joins rows by itself.'
        )
    is_flat = len(batch[TOKENS]) == 1 and {"position_ids", "labels"} <= batch.keys() and "attention_mask" not in batch
    return dict(batch) if is_flat else flat_batch(batch)


def padded_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A default batch, padded on the right to its longest row."""
    columns, lengths = _token_columns(batch)
    # An attention_mask would make a model ignore the borders in rows that were packed in advance.
    if "position_ids" not in columns or np.count_nonzero(columns["position_ids"] == 0) <= len(lengths):
        columns["attention_mask"] = np.ones(lengths.sum(), np.int64)
    real = np.arange(lengths.max()) < lengths[:, None]

    def padded(name: str, values: Array) -> Array:
        result = np.full(real.shape, _filler(name), values.dtype)
        result[real] = values
        return result

    return _with_columns(batch, columns, padded)


def unlabel_first_tokens(batch: Any) -> Any:
    """After padding on the left, a row's first token would be predicted in some groups of rows and not in others."""
    if isinstance(batch, MutableMapping):
        columns: list[Any] = [batch.get(name) for name in (TOKENS, "labels", "attention_mask")]
        ids, labels, mask = columns
        if all(isinstance(each, torch.Tensor) and each.ndim == 2 and each.shape == ids.shape for each in columns):
            first = (mask[:, :1] == 0) & (mask != 0) & (mask.cumsum(1) == 1)
            batch["labels"] = labels.masked_fill(first & (labels == ids), IGNORED_LABEL)
    return batch


def _with_columns(
    batch: Mapping[str, Any], columns: dict[str, Array], shape: Callable[[str, Array], Array]
) -> dict[str, Any]:
    others = {name: each for name, each in batch.items() if name != "attention_mask"}
    return others | {name: torch.from_numpy(shape(name, values)) for name, values in columns.items()}


def _token_columns(batch: Mapping[str, Any]) -> tuple[dict[str, Array], Ints]:
    """The columns with a number per token, joined, with masked `labels` and without padding; and the rows' lengths."""
    lengths, columns = widths_of(batch[TOKENS]), {}
    for name, values in batch.items():
        if name == "labels" and isinstance(values, list):
            values = [ids if own is None else own for own, ids in zip(values, batch[TOKENS], strict=True)]
        join = required if name in (TOKENS, "attention_mask", "position_ids", *LABELLING) else joined
        if (found := join(name, values, lengths)) is not None:
            columns[name] = found.astype(batch_dtype(found.dtype), copy=False)
    masks = columns.keys() & (["position_ids"] if columns.keys().isdisjoint(LABELLING) else MASKS)
    labels = columns["labels"] = columns.get("labels", columns[TOKENS]).astype(np.int64)
    for name in masks:
        labels[columns[name] == 0] = IGNORED_LABEL
    if "attention_mask" in columns:
        kept = columns.pop("attention_mask") != 0
        columns, lengths = {name: values[kept] for name, values in columns.items()}, sums(kept, lengths)
    if lengths.all():
        return columns, lengths
    # An empty row gets one token without a label, so that it keeps its place and no batch is empty.
    filled = np.maximum(lengths, 1)
    places = ranges(offsets_of(filled)[:-1], lengths)
    for name, values in columns.items():
        columns[name] = np.full(filled.sum(), _filler(name), values.dtype)
        columns[name][places] = values
    return columns, filled


def _filler(name: str) -> int:
    return IGNORED_LABEL if name == "labels" else 0
