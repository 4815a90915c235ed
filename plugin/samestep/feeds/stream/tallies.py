"""Counts the rows and tokens in some pieces of a source. Tokenizing costs the most, so it may be done for a part."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from samestep.errors import Damaged, DataError
from samestep.feeds.stream.documents import documents
from samestep.feeds.stream.reading import Reading
from samestep.order.arrays import Ints, offsets_of
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.sizes import value_bytes
from samestep.rows.spans import spans_of
from samestep.rows.tables import concat, take
from samestep.runtime.progress import tick
from samestep.sources import Piece
from samestep.transforms.text import IDS, TokenizeText
from samestep.transforms.transform import BadRow, Transform, Transformed

_BATCH_BYTES, _ROW_BYTES, _KEPT_LENGTHS = 8 << 20, 128, 2048
_SLICE_CHARACTERS, _CONTEXT_CHARACTERS = 1024, 32


@dataclass
class Tally:
    rows: float = 0
    tokens: float = 0
    truncated: float = 0
    left_out: float = 0
    stored: float = 0
    """The `Trace.length` of what was counted."""
    work: int = 0
    """What the reading cost, in bytes."""
    lengths: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The tokens of some of the rows that were tokenized whole."""


def work_of(piece: Piece) -> int:
    trace = piece.trace
    rows, stored = max(len(piece.rows), trace.stored_rows if trace else 1), int(trace.length) if trace else 0
    return max(value_bytes(piece.rows), stored) + _ROW_BYTES * rows


class Tallier:
    """Reads a source beneath its tokenizer, and tokenizes as much as it is asked to."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.stream = reading, reading.stream
        self.tokenizer: Transform | None = None
        top = self.stream
        if isinstance(top, Transformed) and "tokenizer" in top.transform.identity() and not top.source.decodes:
            self.stream, self.tokenizer = top.source, top.transform

    def tally(self, pieces: Iterable[Piece], quota: float, seed: int) -> Tally:
        """About `quota` bytes are tokenized, and a little more for each further batch."""
        tally, batch, batches, counted_work, stored = Tally(), list[Rows](), 0, 0, 0.0
        try:
            for piece in pieces:
                batch.append(piece.rows)
                tally.work += work_of(piece)
                stored += piece.trace.length if piece.trace else 0
                if tally.work - counted_work >= _BATCH_BYTES:
                    batches += 1
                    self._add(tally, batch, stored, quota / batches, key(seed, batches))
                    batch, counted_work, stored = [], tally.work, 0.0
            self._add(tally, batch, stored, quota / (batches + 1), seed)
        except BadRow as bad:
            if not (bad.damaged and self.reading.settings.skip_bad_units):
                raise (Damaged if bad.damaged else DataError)(f"A row {bad.problem}") from None
        tally.lengths = tally.lengths[:: len(tally.lengths) // _KEPT_LENGTHS + 1]
        return tally

    def _add(self, tally: Tally, parts: list[Rows], stored: float, quota: float, seed: int) -> None:
        tick()
        rows, scale, pack = concat([part for part in parts if len(part)]), 1.0, self.reading.pack
        if not len(rows):
            tally.stored += stored
            return
        stride = math.ceil(size / quota) if self.tokenizer and (size := value_bytes(rows)) > quota else 1
        # Slices tell only the sum of the lengths well, and the padding of best_fit depends on each of them.
        if stride > 1 and isinstance(self.tokenizer, TokenizeText) and not (pack and pack.method == "best_fit"):
            count, tokens = len(rows), _from_slices(self.tokenizer, rows, stride, seed)
        else:
            if stride > 1:
                kept = max(len(rows) // stride, 1)
                scale, rows = len(rows) / kept, take(rows, (np.arange(kept) * len(rows) + seed % len(rows)) // kept)
                stored *= scale * value_bytes(rows) / size
            rows = self.tokenizer.apply(rows) if self.tokenizer else rows
            if pack and len(rows):
                _, lengths, fitted = documents(rows, pack)
                tally.truncated += scale * fitted["truncated"]
                tally.left_out += scale * fitted["left_out"]
                count = len(rows) - fitted["left_out"]
            else:
                count, lengths = len(rows), _lengths(rows)
            tokens = int(lengths.sum())
            tally.lengths = np.concatenate([tally.lengths, lengths[:: len(lengths) // _KEPT_LENGTHS + 1]])
        tally.rows, tally.tokens = tally.rows + scale * count, tally.tokens + scale * tokens
        tally.stored += stored


def _from_slices(tokenizer: TokenizeText, rows: Rows, stride: int, seed: int) -> float:
    """The texts' tokens, from the tokens per character in every `stride`-th slice of them."""
    texts = tokenizer.checked_texts(rows)
    characters = np.array(list(map(len, texts)))
    offsets = offsets_of(-(-characters // _SLICE_CHARACTERS))
    slices, contexts = [], []
    for number in range(seed % max(min(stride, int(offsets[-1])), 1), int(offsets[-1]), stride):
        row = int(offsets.searchsorted(number, side="right")) - 1
        start = (number - int(offsets[row])) * _SLICE_CHARACTERS
        # Taking off the tokens of what stands before a slice also takes off the special ones, and those of a cut word.
        contexts.append(texts[row][max(start - _CONTEXT_CHARACTERS, 0) : start])
        slices.append(contexts[-1] + texts[row][start : start + _SLICE_CHARACTERS])
    encode = tokenizer.encoder.encode
    special, whole, before = (len(encode(each).flatten()) if each else 0 for each in ([""], slices, contexts))
    density = (whole - before) / max(sum(map(len, slices)) - sum(map(len, contexts)), 1)
    return special * len(texts) + int(characters.sum()) * density


def _lengths(rows: Rows) -> Ints:
    """Empty if the rows hold no token ids."""
    if isinstance(rows, list):
        ids = [row[IDS] for row in rows if isinstance(row, Mapping) and IDS in row]
        lengths = [len(each) for each in ids if isinstance(each, list) or getattr(each, "ndim", 0) > 0]
        return np.array(lengths, np.int64)
    spans = spans_of(rows[IDS]) if IDS in rows.column_names else None
    return np.empty(0, np.int64) if spans is None else spans.lengths
