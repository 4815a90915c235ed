"""Sends planned rows to the ranks that train on them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samestep.exchange import Exchange
from samestep.rows import ranges, take
from samestep.sources import Ints
from samestep.stream.documents import cut
from samestep.stream.rounds import Content, Rounds


class Parcel(NamedTuple):
    """Rows, or segments of documents, on their way to one rank. A slot is a sample's place among that rank's."""

    source: int
    slots: Ints
    rows: Any
    """Whole rows; or, when packing, each column's values for all the segments."""
    places: Ints | None = None
    lengths: Ints | None = None


def deliver(exchange: Exchange, all_rounds: list[Rounds], sources: Ints, samples: Ints, packed: bool) -> list[Parcel]:
    """This rank's parcels, when slot s of rank r takes sample `samples[r, s]` of source `sources[r, s]`."""
    outgoing: list[list[Parcel]] = [[] for _ in range(exchange.size)]
    for source in np.flatnonzero(np.bincount(sources.ravel())).tolist():
        rounds = all_rounds[source]
        ranks, slots = np.nonzero(sources == source)
        wanted = samples[ranks, slots]
        for content in (each.content for each in rounds.planned):
            if content is None or not len(content.rows):
                continue
            for rank, chosen, segments in _held_segments(content, rounds.sample_cells, wanted, ranks):
                if packed:
                    _, offsets, lengths, cells = (values[segments] for values in content.segments)
                    values = cut(content.rows, content.held[segments], offsets, lengths)
                    outgoing[rank].append(Parcel(source, slots[chosen], values, cells % rounds.sample_cells, lengths))
                else:
                    outgoing[rank].append(Parcel(source, slots[chosen], take(content.rows, content.held[segments])))
    received = exchange.all_to_all([parcels or None for parcels in outgoing])
    return [parcel for parcels in received for parcel in parcels or ()]


def _held_segments(content: Content, sample_cells: int, wanted: Ints, ranks: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """For each rank, the segments held here that it needs, and the entry of `wanted` that each is for."""
    first = np.searchsorted(content.segments.cells, wanted * sample_cells)
    counts = np.searchsorted(content.segments.cells, (wanted + 1) * sample_cells) - first
    segments, chosen = ranges(first, counts), np.repeat(np.arange(len(wanted)), counts)
    here = content.held[segments] >= 0
    segments, chosen = segments[here], chosen[here]
    borders = np.searchsorted(ranks[chosen], np.arange(ranks[-1] + 2))
    for rank in np.flatnonzero(np.diff(borders)).tolist():
        part = slice(borders[rank], borders[rank + 1])
        yield rank, chosen[part], segments[part]
