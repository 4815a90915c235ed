"""Deals planned samples to the ranks, sends them there, and cuts them into batches."""

from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from samestep.feeds.feed import NextStep
from samestep.feeds.finishing import finish
from samestep.feeds.stream.delivery import deliver
from samestep.feeds.stream.planner import Planner
from samestep.feeds.stream.rounds import Rounds
from samestep.feeds.stream.shelves import PackedShelf, RowShelf, Shelf
from samestep.order.arrays import Ints
from samestep.order.steps import MicroStep, StepPlan
from samestep.rows.columns import agreed
from samestep.rows.labels import MASKS
from samestep.rows.nested import pin
from samestep.runtime.exchange import Exchange, LocalExchange
from samestep.runtime.settings import Settings

Batches = Generator[tuple[MicroStep, Any], None, None]


def batches_of(planner: Planner, exchange: Exchange, step: NextStep, end: int, settings: Settings) -> Batches:
    """This rank's batches from a step to the position `end`. All that needs the other ranks is done at once."""
    plan = settings.deal(step.start, end, step.sizes).after(step.done)
    ranks = slice(None) if exchange.size > 1 else slice(step.rank, step.rank + 1)  # A simulated rank sends nothing.
    indices, totals = settings.skips.indices(plan.of_ranks(ranks)), plan.counts[:, ranks].sum(axis=0)
    if settings.pack or settings.collate_fn is None:
        _check_columns(planner.rounds, settings)
    return _cut(_shelf(planner, exchange, indices, totals, settings), plan, step.rank, settings)


def rows_at(planner: Planner, indices: Ints, settings: Settings) -> list[Any]:
    """The samples at these indices of the order, from a planner that has no other ranks."""
    if settings.pack:
        _check_columns(planner.rounds, settings)
    return _shelf(planner, LocalExchange(), indices, np.array([len(indices)]), settings).rows(0, len(indices))


def _shelf(planner: Planner, exchange: Exchange, indices: Ints, totals: Ints, settings: Settings) -> Shelf:
    """This rank's samples, when the exchange's first rank gets the first `totals[0]` of `indices`, and so on."""
    parcels = deliver(exchange, planner.rounds, *planner.turns.at(indices), totals, packed=settings.pack is not None)
    if settings.pack:
        masks = [name for name in MASKS if any(name in (each.columns or ()) for each in planner.rounds)]
        return PackedShelf(parcels, settings.pack, int(totals[exchange.rank]), masks)
    return RowShelf(parcels, [each.reading.stream for each in planner.rounds])


def _cut(shelf: Shelf, plan: StepPlan, rank: int, settings: Settings) -> Batches:
    indices = settings.skips.indices(plan.of_ranks(slice(rank, rank + 1)))
    for micro_step, each in zip(plan.micro_steps(rank), plan.batches(rank), strict=True):
        slots = each.start, each.stop
        batch = finish(settings, int(indices[each.start]), partial(shelf.batch, *slots), partial(shelf.rows, *slots))
        yield micro_step, pin(batch) if settings.pin_memory else batch


def _check_columns(all_rounds: list[Rounds], settings: Settings) -> None:
    """In a mix, what a batch holds must not depend on which sources happen to be in it."""
    optional = dict.fromkeys(("labels", *MASKS)) if settings.pack else {}
    known = [(f"the source {each.reading.name!r}", each.columns | optional) for each in all_rounds if each.columns]
    for place, kinds in known[1:]:
        known[0] = known[0][0], agreed(known[0][1], known[0][0], kinds, place)
