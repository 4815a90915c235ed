"""Indexed data, a whole step at a time.

Each rank fetches and measures the rows that the plain deal gives it. The ranks share the measures, make the same plan,
and send each other the rows. So a row is read once, with the seed that it has without balancing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samestep.errors import DataError, SamestepError
from samestep.feeds.dealing import plan_steps
from samestep.feeds.feed import NextStep
from samestep.feeds.finishing import cut
from samestep.feeds.stream.delivery import RowParcel, shared_work
from samestep.feeds.stream.shelves import RowShelf
from samestep.order.arrays import Ints, offsets_of
from samestep.order.steps import MicroStep, Work
from samestep.rows import Rows
from samestep.rows.tables import take
from samestep.runtime.exchange import Exchange
from samestep.runtime.settings import Settings
from samestep.sources import Indexed


class Share(NamedTuple):
    """What a rank has fetched of a step."""

    positions: Ints
    rows: Rows
    measures: Ints | DataError


def plain_batches(step: NextStep, alone: bool) -> list[Ints]:
    """The positions of a rank's batches in the plain deal, without padding. One that is `alone` gets all batches."""
    end, size = step.end_of(1), step.sizes.micro_batch_size
    first, stride = (step.start, size) if alone else (step.start + step.rank * size, step.sizes.micro_step)
    return [np.arange(start, min(start + size, end)) for start in range(first, end, stride)]


def work_of(share: Share | SamestepError, step: NextStep, exchange: Exchange, required: bool) -> Work | None:
    """The work of a whole step. One rank's error is raised on all."""
    if isinstance(share, SamestepError):
        exchange.all_gather(share)
    assert isinstance(share, Share)
    mine = share.measures if isinstance(share.measures, DataError) else [(share.positions - step.start, share.measures)]
    return shared_work(exchange, mine, step.start, step.end_of(1), required)


def regrouped(
    share: Share | SamestepError, step: NextStep, source: Indexed, exchange: Exchange, settings: Settings
) -> Iterator[tuple[MicroStep, Any]]:
    """This rank's batches of a step. All that needs the other ranks is done at once."""
    work = work_of(share, step, exchange, required=bool(settings.balance))
    assert isinstance(share, Share)
    plan = plan_steps(step, step.end_of(1), settings, work)
    wanted, borders = plan.of_ranks(slice(None)), offsets_of(plan.counts.sum(axis=0))
    held = np.full(step.end_of(1) - step.start, -1)
    held[share.positions - step.start] = np.arange(len(share.positions))
    picks = held[wanted - step.start]
    slots = np.flatnonzero(picks >= 0)
    ranks = borders.searchsorted(slots, side="right") - 1
    outgoing: list[Any] = [None] * step.sizes.ranks
    for rank in np.unique(ranks).tolist() if exchange.size > 1 else [step.rank]:
        own = slots[ranks == rank]
        outgoing[rank] = RowParcel(0, own - borders[rank], take(share.rows, picks[own]), np.arange(len(own)))
    parcels = exchange.all_to_all(outgoing) if exchange.size > 1 else outgoing
    return cut(RowShelf([parcel for parcel in parcels if parcel], {0: source}), plan, step.rank, settings)
