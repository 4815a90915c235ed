"""A shelf holds the samples that have arrived on this rank, and cuts batches from them by slot."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from samestep.feeds.stream.delivery import RowParcel, TokenParcel
from samestep.order.arrays import Ints, offsets_of
from samestep.order.packing import Pack
from samestep.rows import Rows
from samestep.rows.collate import Columns, batch_dtype, collate
from samestep.rows.labels import IGNORED_LABEL, MASKS
from samestep.rows.spans import Spans
from samestep.rows.tables import concat, take
from samestep.runtime.faults import read_error
from samestep.sources import Source

_DAMAGED_VALUE = (
    "Repair or remove the file, or set skip_bad_units to go on without the rest of it. If the resume then asks for "
    "a `revise_at` line, add that."
)


class Undecodable(Exception):
    """Its arguments are a row's number in its batch, and the error that `read_error` gives for the place "{place}"."""


class RowShelf:
    def __init__(self, parcels: list[RowParcel], streams: Mapping[int, Source]) -> None:
        self._parcels, self._streams = parcels, streams

    def batch(self, start: int, stop: int) -> Any:
        if self._columns is None:
            return collate(self.rows(start, stop))
        columns, by_slot = self._columns
        return columns.batch(by_slot[start:stop])

    def rows(self, start: int, stop: int) -> list[Any]:
        found: list[Any] = [None] * (stop - start)
        for source, slots, rows, _ in self.parcels(start, stop):
            part = _decoded(self._streams[source], rows, slots)
            if len(part) == len(found):
                return part
            for slot, row in zip(slots.tolist(), part, strict=True):
                found[slot] = row
        return found

    def parcels(self, start: int, stop: int) -> list[RowParcel]:
        """Some slots, not yet decoded, as the parcels for a shelf of their own."""
        found = []
        for source, slots, rows in self._by_source:
            first, last = slots.searchsorted((start, stop)).tolist()
            if first < last:
                found.append(RowParcel(source, slots[first:last] - start, rows[first:last], np.arange(last - first)))
        return found

    @cached_property
    def _columns(self) -> tuple[Columns, Ints] | None:
        if any(isinstance(parcel.rows, list) or self._streams[parcel.source].decodes for parcel in self._parcels):
            return None
        rows, _, picks = _joined(self._parcels)
        return Columns(rows), picks

    @cached_property
    def _by_source(self) -> list[tuple[int, Ints, Rows]]:
        groups = []
        for source in {parcel.source for parcel in self._parcels}:
            rows, slots, picks = _joined([parcel for parcel in self._parcels if parcel.source == source])
            groups.append((source, slots, _unshared(take(rows, picks))))
        self._parcels = []
        return groups


class PackedShelf:
    """Gives transformers' form of a packed batch: position ids restart at each document, and no label crosses one."""

    def __init__(self, parcels: list[TokenParcel], pack: Pack, slot_count: int, masks: list[str]) -> None:
        """`masks` are those that any source has, so that all ranks' batches have the same keys."""
        self._pack, size = pack, pack.seq_length
        cells = np.concatenate([parcel.cells for parcel in parcels])
        lengths = np.concatenate([parcel.columns[pack.column].lengths for parcel in parcels])
        filled = np.bincount(cells // size, lengths, slot_count).astype(np.int64)
        # Padding is one more segment of each sample that is not full.
        padded = np.flatnonzero(filled < size)
        cells, padding = np.concatenate([cells, padded * size + filled[padded]]), size - filled[padded]
        order = np.argsort(cells)
        self._cells, self._filled = cells[order], filled.tolist() if len(padded) else []
        self._borders = np.searchsorted(self._cells, np.arange(slot_count + 1) * size).tolist()
        self._lengths, columns = np.concatenate([lengths, padding])[order], {}
        for name in dict.fromkeys([*(name for parcel in parcels for name in parcel.columns), *masks]):
            parts = [_column(parcel, name, pack) for parcel in parcels]
            columns[name] = Spans.concat([*parts, Spans.prefixes(np.zeros(size, parts[0].dtype), padding)])
        self._masks = [name for name in columns if name in MASKS]
        self._columns = [(name, spans[order], batch_dtype(spans.dtype)) for name, spans in columns.items()]

    def batch(self, start: int, stop: int) -> dict[str, torch.Tensor]:
        size, segments = self._pack.seq_length, slice(self._borders[start], self._borders[stop])
        batch = {name: spans[segments].joined(dtype) for name, spans, dtype in self._columns}
        starts = self._cells[segments] - start * size
        batch["position_ids"] = positions = starts.repeat(self._lengths[segments])
        np.subtract(_count_to(len(positions)), positions, out=positions)
        labels = batch["labels"] = batch["labels"] if "labels" in batch else batch[self._pack.column].copy()
        labels[starts] = IGNORED_LABEL
        for name in self._masks:
            labels[batch[name] == 0] = IGNORED_LABEL
        for sample, filled in enumerate(self._filled[start:stop]):
            if filled < size:
                labels[sample * size + filled : (sample + 1) * size] = IGNORED_LABEL
        return {name: torch.from_numpy(values.reshape(-1, size)) for name, values in batch.items()}

    def rows(self, start: int, stop: int) -> list[Any]:
        batch = self.batch(start, stop)
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def parcels(self, start: int, stop: int) -> list[RowParcel]:
        return [RowParcel(0, np.arange(stop - start), self.rows(start, stop), np.arange(stop - start))]


def _decoded(source: Source, rows: Rows, numbers: Ints) -> list[Any]:
    if not source.decodes:
        return rows if isinstance(rows, list) else source.to_rows(rows)
    try:
        return source.to_rows(rows)
    except Exception as error:
        if len(rows) == 1:
            raise Undecodable(int(numbers[0]), str(read_error("{place}", error, _DAMAGED_VALUE))) from None
    return [row for at in range(len(rows)) for row in _decoded(source, rows[at : at + 1], numbers[at:])]


def _column(parcel: TokenParcel, name: str, pack: Pack) -> Spans:
    """In a mix, a source without labels is labelled by its tokens, and one without a mask trains on all of them."""
    tokens = parcel.columns[pack.column]
    if name in MASKS and name not in parcel.columns:
        return Spans.prefixes(np.ones(pack.seq_length, np.int8), tokens.lengths)
    return parcel.columns.get(name, tokens)


@lru_cache(4)
def _count_to(stop: int) -> Ints:
    return np.arange(stop)


def _unshared(rows: Rows) -> Rows:
    """Padding repeats rows, and a `collate_fn` may change the rows that it gets."""
    if not isinstance(rows, list) or len(set(map(id, rows))) == len(rows):
        return rows
    first = {id(row): number for number, row in reversed(list(enumerate(rows)))}
    return [row if first[id(row)] == number else deepcopy(row) for number, row in enumerate(rows)]


def _joined(parcels: list[RowParcel]) -> tuple[Rows, Ints, Ints]:
    """All the parcels' rows, their slots in ascending order, and the row for each of those."""
    firsts = offsets_of([len(parcel.rows) for parcel in parcels])
    picks = np.concatenate([parcel.picks + first for parcel, first in zip(parcels, firsts, strict=False)])
    slots = np.concatenate([parcel.slots for parcel in parcels])
    order = np.argsort(slots)
    return concat([parcel.rows for parcel in parcels]), slots[order], picks[order]
