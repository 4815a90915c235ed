"""Packing, as a plan on document lengths: which part of which document goes where."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from samestep.checks import suggest, whole_number
from samestep.errors import ConfigError
from samestep.order.arrays import Ints, offsets_of, ranges

_CHOICES = {"method": ("concat", "best_fit"), "overflow": ("truncate", "split", "drop", "error")}


@dataclass(frozen=True)
class Pack:
    """Makes samples of `seq_length` tokens from the documents in `column`.

    "concat" joins documents and cuts where a sample is full. "best_fit" cuts only documents that are longer than a
    sample, and pads what it cannot fill. By default chat data gets "best_fit", and other data "concat".

    `overflow` says what becomes of an example that is longer than a sample: a conversation, or a row with masked
    labels. With `require_borders`, a setup in which the documents of a sample would attend to each other is an error.
    """

    seq_length: int
    column: str = "input_ids"
    method: Literal["concat", "best_fit"] | None = None
    require_borders: bool = True
    overflow: Literal["truncate", "split", "drop", "error"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seq_length", whole_number("pack.seq_length", self.seq_length))
        if not isinstance(self.column, str):
            raise ConfigError(f"pack.column must be a column's name, but is {self.column!r}.")
        if not isinstance(self.require_borders, bool):
            raise ConfigError(f"pack.require_borders must be true or false, but is {self.require_borders!r}.")
        for name, choices in _CHOICES.items():
            if (chosen := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"Unknown packing {name} {chosen!r}. {suggest(str(chosen), choices)}")

    def order(self) -> dict[str, int | str]:
        """What decides the order. Where the method is left open, chat data has its own in its identity."""
        chosen = {"overflow": self.overflow} if self.overflow else {}
        return {"seq_length": self.seq_length, "column": self.column, "method": self.method or "concat", **chosen}


class Segments(NamedTuple):
    """Segment i is `lengths[i]` tokens of row `rows[i]` from `offsets[i]` on, and starts in cell `cells[i]`.

    Cells number the token places of all samples, so cell c lies in sample `c // seq_length`. They are ascending, and
    no segment crosses a sample's border.
    """

    rows: Ints
    offsets: Ints
    lengths: Ints
    cells: Ints


def plan(pack: Pack | None, lengths: Ints, first_cell: int) -> tuple[Segments, int]:
    """The segments of rows with these lengths, and the cell after them. Without packing a row takes one cell."""
    if pack is None:
        rows = np.arange(len(lengths))
        return Segments(rows, np.zeros_like(rows), lengths, first_cell + rows), first_cell + len(rows)
    return (_best_fit if pack.method == "best_fit" else _concat)(lengths, first_cell, pack.seq_length)


def pieces_of(lengths: Ints, seq_length: int) -> Segments:
    """Rows cut into pieces of a sample's length, and a rest. Only the pieces' `cells` mean nothing."""
    return _cut(np.zeros_like(lengths), lengths, seq_length)


def _cut(starts: Ints, lengths: Ints, seq_length: int) -> Segments:
    """Rows that start in the given cells, cut at the samples' borders."""
    first_samples = starts // seq_length
    counts = np.where(lengths > 0, (starts + lengths - 1) // seq_length - first_samples + 1, 0)
    rows = np.repeat(np.arange(len(lengths)), counts)
    borders = ranges(first_samples, counts) * seq_length
    cells = np.maximum(borders, starts[rows])
    ends = np.minimum(borders + seq_length, (starts + lengths)[rows])
    return Segments(rows, cells - starts[rows], ends - cells, cells)


def _concat(lengths: Ints, first_cell: int, seq_length: int) -> tuple[Segments, int]:
    starts = first_cell + offsets_of(lengths)
    return _cut(starts[:-1], lengths, seq_length), int(starts[-1])


def _best_fit(lengths: Ints, first_cell: int, seq_length: int) -> tuple[Segments, int]:
    """Longest first, each into the fullest bin that has room."""
    pieces = pieces_of(lengths, seq_length)
    count = len(pieces.rows)
    by_length = np.argsort(-pieces.lengths, kind="stable")
    bins, places = [], []
    open_bins: list[int] = []  # Sorted; each is `room * count + bin`. A bin has the number of its first piece.
    for piece, length in zip(by_length.tolist(), pieces.lengths[by_length].tolist(), strict=True):
        at = bisect_left(open_bins, length * count)
        room, bin_ = divmod(open_bins.pop(at), count) if at < len(open_bins) else (seq_length, piece)
        bins.append(bin_)
        places.append(seq_length - room)
        if room > length:
            insort(open_bins, (room - length) * count + bin_)
    # In the order of their numbers the bins are as shuffled as the rows were, and not sorted by length.
    numbers, samples = np.unique(np.array(bins, np.int64), return_inverse=True)
    cells = first_cell + samples * seq_length + np.array(places, np.int64)
    order = np.argsort(cells)
    chosen = by_length[order]
    segments = Segments(pieces.rows[chosen], pieces.offsets[chosen], pieces.lengths[chosen], cells[order])
    return segments, first_cell + len(numbers) * seq_length
