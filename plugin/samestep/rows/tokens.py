"""Measures rows of tokens: how much work each gives a model, and how many labels it has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from samestep.errors import DataError
from samestep.order.arrays import Ints, offsets_of
from samestep.rows import Rows
from samestep.rows.labels import IGNORED_LABEL, MASKS
from samestep.rows.spans import spans_of
from samestep.rows.tables import whole

TOKENS = "input_ids"
LABELLING = ("labels", *MASKS)
"""The columns that say which tokens are predicted."""

Array = NDArray[Any]


def measure(rows: Rows, picks: Ints) -> Ints:
    """For each of the rows at `picks`, a line with the fields of `Work`."""
    if isinstance(rows, list):
        rows = [row if isinstance(row := rows[pick], Mapping) else {} for pick in picks.tolist()]
        names, spans = {name for row in rows for name in row}, None
    else:
        names = set(rows.column_names)
        spans = spans_of(rows[TOKENS]) if TOKENS in names else None
    widths = spans.lengths[picks] if spans else widths_of(_values(rows, picks, TOKENS) if TOKENS in names else [None])

    def column(name: str) -> Array:
        if not isinstance(rows, list) and (spans := spans_of(rows[name])) and (spans.lengths[picks] == widths).all():
            return spans[picks].joined()
        return required(name, _values(rows, picks, name), widths)

    kept: slice | Array
    tokens, kept = widths, slice(None)
    if "attention_mask" in names and not (real := column("attention_mask") != 0).all():
        tokens, kept = sums(real, widths), real
    if any(_is_class(_values(rows, picks[:1], name)[0]) for name in {"labels"} & names or {"label"} & names):
        labels = np.ones_like(tokens)
    elif "position_ids" in names and names.isdisjoint(LABELLING):
        labels = label_counts({"position_ids": column("position_ids")[kept]}, tokens)  # None crosses a border.
    else:
        labels = label_counts({name: column(name)[kept] for name in LABELLING if name in names}, tokens)
    squares = tokens**2
    if "position_ids" in names:  # A row may hold several documents. The first n odd numbers add up to n * n.
        squares = sums(2 * column("position_ids")[kept].astype(np.int64) + 1, tokens)
    return np.stack([tokens, squares, np.maximum(widths, 1), labels], axis=1)


def label_counts(columns: Mapping[str, Array], lengths: Ints) -> Ints:
    """How many tokens of each document are predicted. `columns` are their labels and masks, joined."""
    if not columns:
        return np.maximum(lengths - 1, 0)
    flags = [values != (IGNORED_LABEL if name == "labels" else 0) for name, values in columns.items()]
    counted = flags[0] if len(flags) == 1 else np.logical_and.reduce(flags)
    counted[offsets_of(lengths)[:-1][lengths > 0]] = False  # No token comes before a document's first.
    return sums(counted, lengths)


def label_totals(labels: Any) -> set[int]:
    """How many labels a batch has, if the model shifts them and if it does not. Empty if they are no tensor."""
    if not isinstance(labels, torch.Tensor) or labels.ndim == 0:
        return set()
    if labels.ndim != 2 or labels.is_floating_point():
        return {len(labels)}
    return {int((each != IGNORED_LABEL).sum()) for each in (labels, labels[:, 1:])}


def widths_of(ids: Any) -> Ints:
    """The length of each list of token ids."""
    examples = {type(each): each for each in ids}.values()  # Looking into every tensor would be slow.
    if not all(_is_sequence(each) and not (len(each) and _is_sequence(each[0])) for each in examples):
        raise DataError(
            f"To measure and balance rows, each must be a dict with a list of token ids under {TOKENS!r}. Tokenize "
            "the data before it reaches the loader, as samestep.tokenize() does, and not in a collate_fn."
        )
    return np.fromiter(map(len, ids), np.int64, len(ids))


def joined(name: str, values: Any, widths: Ints) -> Array | None:
    """The values of all rows, if each has one number per token. A row without a mask or labels trains on all tokens."""
    if not _is_sequence(values) or len(values) != len(widths):
        return None
    parts = []
    for value, width in zip(values, widths.tolist(), strict=True):
        if value is None and name in ("attention_mask", *LABELLING):
            value = np.ones(width, np.int8)
        if not _is_sequence(value) or len(value) != width:
            return None
        if width:
            try:
                parts.append(np.asarray(value))
            except (TypeError, ValueError):
                return None
    if any(part.ndim != 1 or part.dtype.kind not in "biuf" for part in parts):
        return None
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def required(name: str, values: Any, widths: Ints) -> Array:
    if (found := joined(name, values, widths)) is None:
        remedy = "Give it those, not shifted, or turn balance off."
        if name == "labels":
            remedy += ' For one label per row, use the layout "padded" with a collate_fn.'
        raise DataError(f"To measure and balance rows, {name!r} must hold one number for each token. {remedy}")
    return found


def sums(values: Array, lengths: Ints) -> Ints:
    """The sum of each of these consecutive stretches."""
    totals, filled = np.zeros_like(lengths), lengths > 0
    kind = np.int32 if values.dtype == bool else np.int64
    totals[filled] = np.add.reduceat(values, offsets_of(lengths)[:-1][filled], dtype=kind)
    return totals


def _values(rows: Rows, picks: Ints, name: str) -> list[Any]:
    """A column's values. A list of rows has been picked from already."""
    if isinstance(rows, list):
        return [row.get(name) for row in rows[: len(picks)]]
    picked = rows[name].slice(picks[0], 1) if len(picks) == 1 else whole(rows[name]).take(pa.array(picks))
    return list(picked.to_pylist())


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_class(label: Any) -> bool:
    """Whether a label is a class or a score."""
    return label is not None and not _is_sequence(label)
