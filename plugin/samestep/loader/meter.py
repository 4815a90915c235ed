"""What follows from the work of the latest batch's step: the batch's weight in the loss, and what the step wastes."""

from samestep.errors import ConfigError
from samestep.feeds.feed import Feed, NextStep
from samestep.loader.clock import Clock
from samestep.order.balancing import Balance, deal_by_cost, waste
from samestep.order.steps import LastStep, Sizes, Work, deal_in_order
from samestep.rows.tokens import label_totals
from samestep.runtime.settings import Settings


class Meter:
    """A plan mostly comes with its work. Only indexed data without `balance` is measured when someone asks."""

    def __init__(self) -> None:
        self._shared: Work | None = None
        self._sampled: tuple[int, Work | None] | None = None

    def loss_weight(self, feed: Feed, clock: Clock, sizes: Sizes, rank: int) -> float:
        latest = clock.latest
        if latest.plan is None:
            raise ConfigError("loss_weight belongs to the latest batch, and there is none yet. Read it in the loop.")
        start, end = _bounds(clock)
        if not (work := latest.plan.work):
            if not (self._shared and (self._shared.start, self._shared.end) == (start, end)):
                self._shared = feed.measure(_step(start, end, sizes, rank), together=True)
            work = self._shared
        if work is None:
            raise ConfigError(
                'loss_weight needs rows with token ids under "input_ids". Their "labels" and loss masks, if they have '
                "any, must hold one number per token."
            )
        positions = latest.plan.real_positions(latest.number, slice(rank, rank + 1))
        own = int(work.labels[positions - work.start].sum())
        made = label_totals(latest.labels) if latest.plan.work and len(positions) == latest.own else None
        if made and own not in made:
            raise ConfigError(
                f"The batch has {min(made)} labels, but its rows have {own}, so loss_weight would be wrong. Give the "
                'rows their final "labels" or a loss mask, and let the collate_fn pass those on. With balance, rows '
                'of tokens need no collate_fn. A column "label" counts as a class, so remove it if it is none.'
            )
        return own / max(int(work.between(start, end).labels.sum()), 1) * clock.runs[-1][2] / sizes.micro_batch_size

    def waste(self, feed: Feed, clock: Clock, sizes: Sizes, settings: Settings) -> dict[str, float]:
        if clock.latest.plan is None:
            return {}
        start, end = _bounds(clock)
        if work := clock.latest.plan.work:
            work = work.between(start, end)
        else:
            # This rank reads every rank's rows for it. Doing so once in so many steps at most doubles its reading.
            if not (self._sampled and 0 <= clock.step - self._sampled[0] < sizes.ranks):
                self._sampled = clock.step, feed.measure(_step(start, end, sizes, 0), together=False)
            work = self._sampled[1]
        if work is None or len(work.tokens) > sizes.step:
            return {}
        layout, width = settings.layout_under(settings.balance or Balance()), settings.model_width
        plain = waste(deal_in_order(work.start, work.end, sizes), work, settings.layout_under(None), width)
        balanced = waste(deal_by_cost(work, sizes, layout, width), work, layout, width)
        own, other, prefix = (balanced, plain, "unbalanced") if settings.balance else (plain, balanced, "balanced")
        return own | {f"{prefix}_{name}": value for name, value in other.items()}


def _bounds(clock: Clock) -> tuple[int, int]:
    """The positions of the latest batch's step."""
    if not clock.handed:
        return clock.positions_of(clock.step - 1)
    plan = clock.latest.plan
    assert plan is not None
    planned_to = plan.work.end if plan.work else int(plan.positions.max()) + 1  # An epoch's last step may be short.
    return clock.step_start, min(clock.step_start + clock.runs[-1][2], planned_to)


def _step(start: int, end: int, sizes: Sizes, rank: int) -> NextStep:
    return NextStep(start, 0, LastStep(start, end), sizes, rank)
