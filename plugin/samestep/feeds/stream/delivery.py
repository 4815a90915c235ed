"""Measures planned rows where they are held, and sends them to the ranks that train on them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samestep.errors import DataError
from samestep.feeds.stream.contents import Content
from samestep.feeds.stream.rounds import Rounds
from samestep.order.arrays import Ints, ranges
from samestep.order.steps import Work
from samestep.rows import Rows
from samestep.rows.spans import Spans
from samestep.rows.tables import take
from samestep.rows.tokens import LABELLING, label_counts, measure
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings

Measures = list[tuple[Ints, Ints]] | DataError
"""Pairs of sample numbers and lines with the fields of `Work`, for a part of each sample. Or why there are none."""


class RowParcel(NamedTuple):
    """Rows for one rank: `rows[picks[i]]` is for `slots[i]`. A slot is a sample's place among that rank's."""

    source: int
    slots: Ints
    rows: Rows
    picks: Ints


class TokenParcel(NamedTuple):
    """Segments of documents for one rank. Segment i starts at `cells[i]`, counted through that rank's slots."""

    cells: Ints
    columns: dict[str, Spans]


def deliver(
    exchange: Exchange, all_rounds: list[Rounds], sources: Ints, samples: Ints, totals: Ints, packed: bool
) -> list[Any]:
    """This rank's parcels. `sources` and `samples` name what each rank takes, and `totals` how many samples that is."""
    outgoing: list[list[RowParcel | TokenParcel]] = [[] for _ in range(exchange.size)]
    all_ranks, all_slots = np.arange(len(totals)).repeat(totals), ranges(np.zeros_like(totals), totals)
    for source in np.flatnonzero(np.bincount(sources)).tolist():
        size, of_source = all_rounds[source].sample_cells, sources == source
        ranks, slots, wanted = all_ranks[of_source], all_slots[of_source], samples[of_source]
        for content in (each.content for each in all_rounds[source].planned):
            if content is None or not len(content.rows):
                continue
            for rank, chosen, segments in _held_segments(content, size, wanted, ranks):
                rows, picks = content.rows, content.held[segments]
                if packed:
                    _, offsets, lengths, cells = (values[segments] for values in content.segments)
                    columns = {name: spans[picks].cut(offsets, lengths) for name, spans in content.documents.items()}
                    outgoing[rank].append(TokenParcel(slots[chosen] * size + cells % size, columns))
                    continue
                # A large share that stays on this rank is not copied before it is batched.
                if rank != exchange.rank or 4 * len(picks) < len(rows):
                    rows, picks = take(rows, picks), np.arange(len(picks))
                outgoing[rank].append(RowParcel(source, slots[chosen], rows, picks))
    received = exchange.all_to_all([parcels or None for parcels in outgoing])
    return [parcel for parcels in received for parcel in parcels or ()]


def measure_held(all_rounds: list[Rounds], sources: Ints, samples: Ints, settings: Settings) -> Measures:
    """The measures of what this rank holds of these samples."""
    found = []
    for source in np.flatnonzero(np.bincount(sources)).tolist():
        numbers, size = np.flatnonzero(sources == source), all_rounds[source].sample_cells
        for content in (each.content for each in all_rounds[source].planned):
            if content is None or not len(content.rows):
                continue
            for _, chosen, segments in _held_segments(content, size, samples[numbers], np.zeros_like(numbers)):
                try:
                    found.append((numbers[chosen], _measure_segments(content, segments, settings)))
                except DataError as error:
                    return DataError(f"In {all_rounds[source].reading.name!r}: {error}")
    return found


def shared_work(exchange: Exchange, mine: Measures, start: int, end: int, required: bool) -> Work | None:
    """The sum of all ranks' measures. Rows that cannot be measured are an error only if the work is `required`."""
    everyone = exchange.all_gather(None if isinstance(mine, DataError) and not required else mine)
    if any(each is None for each in everyone):
        return None
    numbers, lines = map(np.concatenate, zip(*(pair for pairs in everyone for pair in pairs), strict=True))
    return Work(start, *(np.bincount(numbers, field, end - start).astype(np.int64) for field in lines.T))


def _measure_segments(content: Content, segments: Ints, settings: Settings) -> Ints:
    picks = content.held[segments]
    if not settings.pack:
        return measure(content.rows, picks)
    offsets, lengths = content.segments.offsets[segments], content.segments.lengths[segments]
    documents = content.documents
    columns = {name: documents[name][picks].cut(offsets, lengths).joined() for name in LABELLING if name in documents}
    return np.stack([lengths, lengths**2, lengths, label_counts(columns, lengths)], axis=1)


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
