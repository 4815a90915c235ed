"""A shelf holds the samples that have arrived on this rank, and cuts batches from them by slot."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch

from samestep.collate import Columns, batch_dtype, collate
from samestep.packing import Pack
from samestep.rows import concat, copy_spans, offsets_of, take
from samestep.sources import Ints, Rows, Stream
from samestep.stream.delivery import Parcel

IGNORED_LABEL = -100


class Shelf(ABC):
    @abstractmethod
    def batch(self, start: int, stop: int) -> Any:
        """These slots as a batch."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> list[Any]:
        """These slots as rows for a `collate_fn`."""


class RowShelf(Shelf):
    def __init__(self, parcels: list[Parcel], streams: list[Stream]) -> None:
        self._parcels, self._streams = parcels, streams

    def batch(self, start: int, stop: int) -> Any:
        if self._columns is None:
            return collate(self.rows(start, stop))
        columns, by_slot = self._columns
        return columns.batch(by_slot[start:stop])

    def rows(self, start: int, stop: int) -> list[Any]:
        found: list[Any] = [None] * (stop - start)
        for stream, slots, rows in self._by_source:
            first, last = slots.searchsorted((start, stop)).tolist()
            if first < last:
                part = rows[first:last] if isinstance(rows, list) else stream.to_rows(rows[first:last])
                for slot, row in zip(slots[first:last].tolist(), part, strict=True):
                    found[slot - start] = row
        return found

    @cached_property
    def _columns(self) -> tuple[Columns, Ints] | None:
        if any(isinstance(parcel.rows, list) for parcel in self._parcels):
            return None
        rows, slots = _joined(self._parcels)
        self._parcels = []
        return Columns(rows), np.argsort(slots)

    @cached_property
    def _by_source(self) -> list[tuple[Stream, Ints, Rows]]:
        groups = []
        for source in {parcel.source for parcel in self._parcels}:
            rows, slots = _joined([parcel for parcel in self._parcels if parcel.source == source])
            order = np.argsort(slots)
            groups.append((self._streams[source], slots[order], take(rows, order)))
        self._parcels = []
        return groups


class PackedShelf(Shelf):
    """Gives transformers' form of a packed batch: position ids restart at each document, and no label crosses one."""

    def __init__(self, parcels: list[Parcel], pack: Pack, slot_count: int) -> None:
        self._pack, self._positions = pack, np.arange(pack.seq_length)
        slots, places, lengths = (
            np.concatenate([getattr(parcel, name) for parcel in parcels]) for name in ("slots", "places", "lengths")
        )
        starts = offsets_of(lengths)
        self._filled = np.bincount(slots, lengths, slot_count).astype(np.int64)
        # Padding is one more segment of each sample that is not full, cut from zeros behind the real values.
        padded = np.flatnonzero(self._filled < pack.seq_length)
        cells = np.concatenate([slots * pack.seq_length + places, padded * pack.seq_length + self._filled[padded]])
        order = np.argsort(cells)
        self._cells = cells[order]
        self._starts = np.concatenate([starts[:-1], np.full(len(padded), starts[-1])])[order]
        self._lengths = np.concatenate([lengths, pack.seq_length - self._filled[padded]])[order]
        self._borders = np.searchsorted(self._cells, np.arange(slot_count + 1) * pack.seq_length).tolist()
        self._values = {}
        for name in {name: None for parcel in parcels for name in parcel.rows}:
            # In a mix, a source without labels of its own is labelled by its tokens.
            parts = [parcel.rows.get(name, parcel.rows[pack.column]) for parcel in parcels]
            self._values[name] = np.concatenate([*parts, np.zeros(pack.seq_length, parts[0].dtype)])

    def batch(self, start: int, stop: int) -> dict[str, torch.Tensor]:
        seq_length, part = self._pack.seq_length, slice(self._borders[start], self._borders[stop])
        starts, lengths = self._starts[part], self._lengths[part]
        batch = {
            name: copy_spans(values, starts, lengths, batch_dtype(values)) for name, values in self._values.items()
        }
        batch["position_ids"] = copy_spans(self._positions, np.zeros_like(starts), lengths)
        labels = batch["labels"] = batch["labels"] if "labels" in batch else batch[self._pack.column].copy()
        labels[self._cells[part] - start * seq_length] = IGNORED_LABEL
        for sample, filled in enumerate(self._filled[start:stop].tolist()):
            if filled < seq_length:
                labels[sample * seq_length + filled : (sample + 1) * seq_length] = IGNORED_LABEL
        return {name: torch.from_numpy(values.reshape(-1, seq_length)) for name, values in batch.items()}

    def rows(self, start: int, stop: int) -> list[Any]:
        batch = self.batch(start, stop)
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _joined(parcels: list[Parcel]) -> tuple[Rows, Ints]:
    return concat([parcel.rows for parcel in parcels]), np.concatenate([parcel.slots for parcel in parcels])
