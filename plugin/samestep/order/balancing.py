"""Deals a step's samples by their cost, so that no rank waits for another. Every rank computes the same plan."""

from dataclasses import dataclass
from heapq import heapify, heappop, heappush, heapreplace
from typing import Literal

import numpy as np

from samestep.checks import suggest, whole_number
from samestep.errors import ConfigError
from samestep.order.arrays import Ints, offsets_of
from samestep.order.steps import Sizes, StepPlan, Work, deal_evenly

Layout = Literal["flat", "padded", "packed", "collated"]
"""With "collated" a `collate_fn` pads the rows, so they keep any padding that they have already."""

_LAYOUTS = ("flat", "padded")
_PADDING = ("padded", "collated")
_USUAL_HIDDEN_SIZE = 4096


@dataclass(frozen=True)
class Balance:
    """Regroups each step's samples into micro-batches of like cost.

    "flat" joins a micro-batch's rows into one, and "padded" groups rows of like length. The default is "padded", unless
    a hook finds that the model keeps joined rows apart at no cost. Packed samples need no layout.
    `hidden_size` is the model's, which hooks fill in. It weighs a token's own cost against that of attention.
    """

    layout: Literal["flat", "padded"] | None = None
    hidden_size: int | None = None

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout not in _LAYOUTS:
            raise ConfigError(f"Unknown balance.layout {self.layout!r}. {suggest(str(self.layout), _LAYOUTS)}")
        if self.hidden_size is not None:
            object.__setattr__(self, "hidden_size", whole_number("balance.hidden_size", self.hidden_size))
            if self.hidden_size > 2**20:
                raise ConfigError(f"balance.hidden_size is {self.hidden_size}. Give the model's width, such as 4096.")


def deal_by_cost(work: Work, sizes: Sizes, layout: Layout, hidden_size: int | None) -> StepPlan:
    """Plans one step. No micro-batch is empty, or has more tokens than the largest of the plain deal has with padding.

    Micro-steps with more samples come first. What is left of a step then always fits its remaining micro-batches at
    the plain size, so a state from the middle of a step can be resumed without balancing.
    """
    count, shape = len(work.tokens), (sizes.grad_accum_steps, sizes.ranks)
    if count < shape[0] * shape[1]:
        return deal_evenly(np.arange(work.start, work.end), shape, work.start)
    lengths, costs = _lengths_and_costs(work, layout, hidden_size)
    order = np.argsort(-costs, kind="stable")
    lengths, costs, room = lengths[order], costs[order], sizes.micro_batch_size * int(work.widths.max())
    if layout in _PADDING:
        places = _cut(costs, lengths, room, shape)
    else:
        if layout == "packed":  # Each micro-batch gets equally many samples, so only their cost above the least counts.
            costs = costs - costs[-1]
        heights = _heights(costs, shape, room // int(lengths.min())).repeat(sizes.ranks)
        places = _fill(costs, lengths, room, heights)
    batch_of = np.empty(count, np.int64)
    batch_of[order] = places
    counts = np.bincount(batch_of).reshape(shape)
    fullest_first = np.argsort(-counts.sum(axis=1), kind="stable")
    batch_of = np.argsort(fullest_first)[batch_of // sizes.ranks] * sizes.ranks + batch_of % sizes.ranks
    counts = counts[fullest_first]
    return StepPlan(work.start + np.argsort(batch_of * count + np.arange(count)), counts, counts)


def batch_costs(plan: StepPlan, work: Work, layout: Layout, hidden_size: int | None) -> tuple[Ints, Ints]:
    """Each micro-batch's tokens with padding, and its modelled cost, as [micro-step, rank]."""
    firsts, samples = offsets_of(plan.counts.ravel())[:-1], plan.positions - work.start

    def total(values: Ints) -> Ints:
        if layout in _PADDING:
            return np.maximum.reduceat(values[samples], firsts).reshape(plan.counts.shape) * plan.counts
        return np.add.reduceat(values[samples], firsts).reshape(plan.counts.shape)

    lengths, costs = _lengths_and_costs(work, layout, hidden_size)
    return total(lengths), total(costs)


def waste(plan: StepPlan, work: Work, layout: Layout, hidden_size: int | None) -> dict[str, float]:
    """The share of padding in a step's tokens, and how much longer its slowest ranks work than the mean."""
    tokens, costs = batch_costs(plan, work, layout, hidden_size)
    return {
        "padding": float(1 - work.tokens.sum() / tokens.sum()),
        "imbalance": float(costs.max(axis=1).sum() / costs.mean(axis=1).sum()),
    }


def _lengths_and_costs(work: Work, layout: Layout, hidden_size: int | None) -> tuple[Ints, Ints]:
    """A document of n tokens costs 6 * hidden_size * n + n * n. A packed sample's padding is one more document."""
    lengths = np.maximum(work.tokens, 1) if layout in ("flat", "padded") else work.widths
    squares = lengths**2 if layout in _PADDING else work.squares + (lengths - work.tokens) ** 2
    return lengths, 6 * (hidden_size or _USUAL_HIDDEN_SIZE) * lengths + squares


def _fill(costs: Ints, lengths: Ints, room: int, heights: Ints) -> Ints:
    """The micro-batch of each sample, dearest first: the one that lies farthest below its micro-step's height."""
    batches, count = len(heights), len(costs)
    # A key is (cost so far - height) * batches + the batch's number, so the heap holds plain numbers.
    open_keys = [batch - height * batches for batch, height in enumerate(heights.tolist())]
    heapify(open_keys)
    too_full: list[tuple[int, int]] = []
    tokens, empty = [0] * batches, batches
    places: list[int] = []
    for left, cost, length in zip(range(count, 0, -1), costs.tolist(), lengths.tolist(), strict=True):
        if left == empty:
            return np.array(places + [batch for batch in range(batches) if not tokens[batch]])
        while too_full and too_full[0][0] + length <= room:
            heappush(open_keys, heappop(too_full)[1])
        # This ends, because some batch has fewer samples than a plain one, and so has room for the longest.
        while (held := tokens[batch := open_keys[0] % batches]) + length > room:
            heappush(too_full, (held, heappop(open_keys)))
        heapreplace(open_keys, open_keys[0] + cost * batches)
        tokens[batch] = held + length
        empty -= not held
        places.append(batch)
    return np.array(places)


def _heights(costs: Ints, shape: tuple[int, int], most: int) -> Ints:
    """What a batch of each micro-step should cost: an even share of what is left, or that of the dearest sample left.

    `most` is how many samples a batch has room for.
    """
    (micro_steps, ranks), totals = shape, costs.cumsum()
    heights, dearest, used = [], 0, 0
    for left in range(micro_steps, 0, -1):
        heights.append(max(int(totals[-1] - used) // (left * ranks), int(costs[dearest])))
        used += heights[-1] * ranks
        fitting = min(int(totals.searchsorted(used, side="right")), dearest + most * ranks)
        dearest = min(fitting, len(costs) - (left - 1) * ranks)  # Each later batch needs a sample.
    return np.array(heights)


def _cut(costs: Ints, lengths: Ints, room: int, shape: tuple[int, int]) -> Ints:
    """Cuts samples that are sorted by length into padded micro-batches, at the lowest height that holds them all."""
    count, batches = len(costs), shape[0] * shape[1]
    each_cost, most = costs.tolist(), (room // lengths).tolist()

    def counts_at(level: int) -> list[int]:
        counts, first = [], 0
        for micro_step in range(shape[0]):
            height = max(level, each_cost[first])
            for others in range(batches - micro_step * shape[1] - 1, batches - (micro_step + 1) * shape[1] - 1, -1):
                counts.append(min(height // each_cost[first], most[first], count - first - others))
                first += counts[-1]
        return counts

    low, high = 0, each_cost[0] * most[0]
    while high - low > high // 256 + 1:
        middle = (low + high) // 2
        low, high = (low, middle) if sum(counts_at(middle)) == count else (middle, high)
    return np.arange(batches).repeat(counts_at(high))
