"""Deals planned samples to the ranks, sends them there, and cuts them into batches."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from samestep.errors import DataError
from samestep.feeds.dealing import plan_steps
from samestep.feeds.feed import NextStep
from samestep.feeds.finishing import FinishAll, Shelf, cut
from samestep.feeds.stream.delivery import deliver, measure_held, shared_work
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Rounds
from samestep.feeds.stream.shelves import PackedShelf, RowShelf, Undecodable
from samestep.order.arrays import Ints
from samestep.order.steps import MicroStep, Work
from samestep.rows.columns import agreed
from samestep.rows.labels import MASKS
from samestep.rows.tokens import TOKENS
from samestep.runtime.exchange import Exchange, LocalExchange
from samestep.runtime.settings import Settings

Batches = Generator[tuple[MicroStep, Any], None, None]


def batches_of(
    planner: Planner, exchange: Exchange, step: NextStep, end: int, settings: Settings, finish_all: FinishAll
) -> Batches:
    """This rank's batches from a step to the position `end`. All that needs the other ranks is done at once."""
    plan = plan_steps(step, end, settings, _work(planner, exchange, step.start, end, settings))
    if len(planner.rounds) > 1:
        sources, _ = planner.turns.at(settings.skips.indices(np.arange(step.start, end)))
        plan = plan._replace(sources=(step.start, sources))
    ranks = slice(None) if exchange.size > 1 else slice(step.rank, step.rank + 1)  # A simulated rank sends nothing.
    indices, totals = settings.skips.indices(plan.of_ranks(ranks)), plan.counts[:, ranks].sum(axis=0)
    if settings.pack or settings.collate_fn is None:
        _check_columns(planner.rounds, settings)
    shelf = _shelf(planner, exchange, indices, totals, settings)
    return cut(shelf, plan, step.rank, settings, partial(_naming_bad_rows, planner, finish_all))


def rows_at(planner: Planner, indices: Ints, settings: Settings) -> list[Any]:
    """The samples at these indices of the order, from a planner that has no other ranks."""
    if settings.pack:
        _check_columns(planner.rounds, settings)
    try:
        return _shelf(planner, LocalExchange(), indices, np.array([len(indices)]), settings).rows(0, len(indices))
    except Undecodable as error:
        raise _named(error, planner, indices) from None


def _naming_bad_rows(
    planner: Planner, finish_all: FinishAll, shelf: Shelf, batches: list[slice], indices: Ints, settings: Settings
) -> Generator[Any, None, None]:
    with closing(finish_all(shelf, batches, indices, settings)) as finished:
        for slots in batches:
            try:
                yield next(finished)
            except Undecodable as error:
                raise _named(error, planner, indices[slots]) from None


def _named(error: Undecodable, planner: Planner, indices: Ints) -> DataError:
    number, message = error.args
    source, sample = (int(each[0]) for each in planner.turns.at(indices[number : number + 1]))
    _, name, row = planner.rounds[source].origins(sample, sample + 1)[sample][0]
    return DataError(message.replace("{place}", f"row {row} of {name}", 1))


def _work(planner: Planner, exchange: Exchange, start: int, end: int, settings: Settings) -> Work | None:
    """The work of these positions, if the samples are tokens. Each rank measures the rows that it has read."""
    if not (settings.balance or settings.pack or any(TOKENS in (each.columns or ()) for each in planner.rounds)):
        return None
    places = planner.turns.at(settings.skips.indices(np.arange(start, end)))
    work = shared_work(exchange, measure_held(planner.rounds, *places, settings), start, end, bool(settings.balance))
    return work._replace(widths=np.full(end - start, settings.pack.seq_length)) if work and settings.pack else work


def _shelf(planner: Planner, exchange: Exchange, indices: Ints, totals: Ints, settings: Settings) -> Shelf:
    """This rank's samples, when the exchange's first rank gets the first `totals[0]` of `indices`, and so on."""
    parcels = deliver(exchange, planner.rounds, *planner.turns.at(indices), totals, packed=settings.pack is not None)
    if settings.pack:
        masks = [name for name in MASKS if any(name in (each.columns or ()) for each in planner.rounds)]
        return PackedShelf(parcels, settings.pack, int(totals[exchange.rank]), masks)
    return RowShelf(parcels, {p.source: planner.rounds[p.source].reading.stream for p in parcels})


def _check_columns(all_rounds: list[Rounds], settings: Settings) -> None:
    """In a mix, what a batch holds must not depend on which sources happen to be in it."""
    optional = ("labels", *MASKS) if settings.pack else ()
    known = [
        (f"the source {each.reading.name!r}", {n: kind for n, kind in each.columns.items() if n not in optional})
        for each in all_rounds
        if each.columns and not each.reading.stream.decodes  # What it holds is not what its batches hold.
    ]
    for place, kinds in known[1:]:
        known[0] = known[0][0], agreed(known[0][1], known[0][0], kinds, place)
