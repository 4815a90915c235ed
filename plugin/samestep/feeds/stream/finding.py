"""Finds the samples that hold a file's row, by running the rounds of its source."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from samestep.feeds.stream.file_rows import FileRow
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Round

_STRIDE = 4096


class Found(NamedTuple):
    """A sample with some of the row. `order_index` is None where packing has left the row out."""

    pass_index: int
    order_index: int | None
    tokens: tuple[int, int] | None


def find_row(planner: Planner, source: int, row: FileRow, stop: int, report: Callable[[int], object]) -> list[Found]:
    """From the planner's anchor to the index `stop`. `report` is told of each advance in samples."""
    found, waiting, seen = [], list[tuple[int, Found]](), (-1, -1)
    try:
        for start in range(planner.anchor, stop, _STRIDE):
            if start >= planner.turns.end:
                break
            end = min(start + _STRIDE, stop)
            for each in _rounds(planner, source, start, end):
                if (place := (each.prepared.start.pass_index, each.prepared.start.number)) > seen:
                    seen = place
                    waiting += _in_round(each, row)
            if waiting:
                indices = np.arange(start, min(end, planner.turns.end))
                sources, samples = planner.turns.at(indices)
                for sample, hit in waiting:
                    at = indices[(sources == source) & (samples == sample)].tolist()
                    found += [hit if hit.order_index is None else hit._replace(order_index=index) for index in at]
                done = planner.turns.counts(int(indices[-1]) + 1)[source]
                waiting = [(sample, hit) for sample, hit in waiting if sample >= done]
            report(end - start)
    finally:
        planner.stop()
    return found


def _rounds(planner: Planner, source: int, start: int, stop: int) -> Iterator[Round]:
    """The source's rounds for these indices. The others are read only while a cap may still change the turns."""
    if any(most and each not in planner.caps for each, most in enumerate(planner.weighting.mix.max_passes)):
        planner.plan(start, [(start, stop)])
    else:
        planner.turns.forget(start)
        wanted = planner.turns.counts(min(stop, planner.turns.end))[source]
        while wanted > max(planner.rounds[source].complete, planner.turns.counts(start)[source]):
            planner.skim_round(source)
            yield planner.rounds[source].planned[-1]
            planner.rounds[source].release(planner.rounds[source].complete)
    yield from planner.rounds[source].planned


def _in_round(each: Round, row: FileRow) -> Iterator[tuple[int, Found]]:
    """With the number of each sample among those of the source. Its index is not known yet."""
    (start, courses, _), reading = each.prepared, row.reading
    size = reading.settings.sample_cells
    for place in row.places(each.intake, courses):
        segments, _ = each.intake.segments(start, courses, reading.name, reading.settings)
        own = segments.rows == place
        for offset, length, cell in zip(*(values[own].tolist() for values in segments[1:]), strict=True):
            yield cell // size, Found(start.pass_index, 0, (offset, offset + length) if reading.pack else None)
        if not each.intake.tokens[place]:
            yield start.cells // size, Found(start.pass_index, None, None)
