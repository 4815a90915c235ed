"""Makes examples fit a sample. An example is a conversation, or a row that is trained on only in part."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samestep.errors import DataError
from samestep.order.arrays import Ints, offsets_of
from samestep.order.packing import Pack, pieces_of
from samestep.rows.labels import IGNORED_LABEL, MASKS
from samestep.rows.spans import list_array, spans_of


def fit_examples(table: pa.Table, lengths: Ints, pack: Pack, *, is_chat: bool) -> tuple[pa.Table, Ints, Counter[str]]:
    """Applies `pack.overflow`, and leaves out what has no label. A row that is left out gets the length 0."""
    marks = [_values(table, name) != 0 for name in MASKS if name in table.column_names]
    if "labels" in table.column_names:
        marks.append(_values(table, "labels") != IGNORED_LABEL)
    if not marks or not lengths.any():
        return table, lengths, Counter()
    trained, pieces = np.logical_and.reduce(marks), pieces_of(lengths, pack.seq_length)
    starts = offsets_of(lengths)[pieces.rows] + pieces.offsets
    is_first = pieces.offsets == 0

    def per_row(values: Any) -> Ints:
        return np.bincount(pieces.rows, values, len(lengths)).astype(np.int64)

    # Nothing predicts the first token of a row or of a piece, so its label says nothing.
    labels = np.add.reduceat(trained, starts, dtype=np.int64) - trained[starts]
    row_labels = per_row(labels + (trained[starts] & ~is_first))
    is_example = (lengths > 0) & (is_chat | (row_labels < lengths - 1))
    if not is_example.any():
        return table, lengths, Counter()
    is_long = is_example & (lengths > pack.seq_length) & (row_labels > 0)
    if pack.overflow == "error" and is_long.any():
        raise DataError(
            f"An example has {lengths[is_long][0]} tokens, and a sample holds {pack.seq_length}. Raise the pack's "
            'seq_length, or set its overflow to "truncate", "split" or "drop".'
        )
    if pack.overflow == "split":
        # "concat" cuts in other places, so there a piece cannot be taken out of a row.
        kept = labels > 0 if pack.method == "best_fit" else row_labels[pieces.rows] > 0
    else:
        kept = is_first & (labels > 0) & ~(is_long[pieces.rows] & (pack.overflow == "drop"))
    kept |= ~is_example[pieces.rows]
    left = per_row(pieces.lengths * kept)
    counted = {"examples": is_example, "truncated": (left > 0) & (left < lengths), "left_out": is_example & (left == 0)}
    if not kept.all():
        tokens = kept.repeat(pieces.lengths)
        table = pa.table({name: list_array(_values(table, name)[tokens], left) for name in table.column_names})
    return table, left, Counter({name: int(rows.sum()) for name, rows in counted.items()})


def _values(table: pa.Table, name: str) -> NDArray[Any]:
    spans = spans_of(table[name])
    assert spans is not None
    return spans.joined()
