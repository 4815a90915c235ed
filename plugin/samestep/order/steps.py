"""Step plans: which samples go to which micro-batch of which rank, and which of them are padding."""

from collections.abc import Callable
from itertools import count, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from samestep.order.arrays import Ints, offsets_of, ranges


class Sizes(NamedTuple):
    ranks: int
    micro_batch_size: int
    grad_accum_steps: int

    @property
    def micro_step(self) -> int:
        """The samples in one batch of every rank."""
        return self.ranks * self.micro_batch_size

    @property
    def step(self) -> int:
        return self.ranks * self.micro_batch_size * self.grad_accum_steps


class Work(NamedTuple):
    """What each sample from the position `start` on gives a model to do."""

    start: int
    tokens: Ints
    """Without padding."""
    squares: Ints
    """The sum of the squared lengths of its documents."""
    widths: Ints
    """Its length with the padding that it has already. At least 1."""
    labels: Ints
    """How many of its tokens are predicted."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def between(self, start: int, end: int) -> "Work":
        part = slice(start - self.start, end - self.start)
        return Work(start, self.tokens[part], self.squares[part], self.widths[part], self.labels[part])


class MicroStep(NamedTuple):
    """What one batch on every rank adds up to."""

    samples: int
    """Over all ranks, without padding."""
    real: tuple[int | None, ...] | None = None
    """If there is padding: how many leading samples of each rank's batch are real, or None for all of them."""
    own: int | None = None
    """The samples in this rank's batch, with padding. None where it is not known."""
    plan: "StepPlan | None" = None
    number: int = 0
    """Which of the plan's micro-steps this is."""
    labels: Any = None
    """Those of this rank's finished batch, to check the plan's count of them and to weigh losses."""


class StepPlan(NamedTuple):
    """The micro-batches of some consecutive steps. They need not be equally large."""

    positions: Ints
    """The samples of each micro-batch: first those of micro-step 0, rank by rank, then those of micro-step 1."""
    counts: Ints
    """The samples in each micro-batch, as [micro-step, rank]."""
    real: Ints
    """How many of those are real. The padding follows them."""
    work: Work | None = None
    """That of all samples of these steps, if they were measured."""
    taken: list[int] | None = None
    """Where samples are regrouped: a bit for each sample of the step that is handed out after each micro-step."""
    sources: tuple[int, Ints] | None = None
    """In a mix: a position, and the source of each sample from there on."""

    def after(self, micro_steps: int) -> "StepPlan":
        """The plan without its first micro-steps."""
        skipped = int(self.counts[:micro_steps].sum())
        rest = self.positions[skipped:], self.counts[micro_steps:], self.real[micro_steps:]
        return StepPlan(*rest, self.work, self.taken and self.taken[micro_steps:], self.sources)

    def real_positions(self, micro_step: int, ranks: slice = slice(None)) -> Ints:
        """The positions of one micro-step without padding, rank by rank."""
        starts = self.counts[:micro_step].sum() + offsets_of(self.counts[micro_step])[:-1]
        return self.positions[ranges(starts[ranks], self.real[micro_step, ranks])]

    def of_ranks(self, ranks: slice) -> Ints:
        """The positions that these ranks get: all of the first rank's, then all of the next one's."""
        starts = offsets_of(self.counts.ravel())[:-1].reshape(self.counts.shape)
        return self.positions[ranges(starts[:, ranks].T.ravel(), self.counts[:, ranks].T.ravel())]

    def batches(self, rank: int) -> list[slice]:
        """Where each of a rank's micro-batches lies among its positions."""
        offsets = offsets_of(self.counts[:, rank]).tolist()
        return list(map(slice, offsets, offsets[1:]))

    def micro_steps(self, rank: int) -> list[MicroStep]:
        samples, own = self.real.sum(axis=1).tolist(), self.counts[:, rank].tolist()
        steps = list(map(MicroStep, samples, repeat(None), own, repeat(self), count()))
        for padded in np.flatnonzero((self.real < self.counts).any(axis=1)).tolist():
            steps[padded] = steps[padded]._replace(real=tuple(self.real[padded].tolist()))
        return steps


Deal = Callable[[int, int, Sizes], StepPlan]
"""Plans the steps that hold the positions from a start to an end. Each step keeps its samples and its micro-steps."""


def deal_in_order(start: int, end: int, sizes: Sizes) -> StepPlan:
    """The ranks take whole micro-batches in turn. A short last step is padded with repeats of its own samples."""
    steps = -(-(end - start) // sizes.step)
    positions = np.arange(start, start + steps * sizes.step)
    shape = (steps * sizes.grad_accum_steps, sizes.ranks)
    real = np.clip(end - positions[:: sizes.micro_batch_size], 0, sizes.micro_batch_size).reshape(shape)
    last_start = start + (steps - 1) * sizes.step
    positions[-sizes.step :] = last_start + np.arange(sizes.step) % (end - last_start)
    return StepPlan(positions, np.full(shape, sizes.micro_batch_size), real)


def deal_with_short_tail(start: int, end: int, sizes: Sizes) -> StepPlan:
    """As `deal_in_order`, but a rank that is alone gets its last rows as a short batch, as from a DataLoader."""
    plan = deal_in_order(start, end, sizes)
    if sizes.ranks > 1:
        return plan
    counts = np.where(plan.real > 0, plan.real, plan.counts)
    return StepPlan(plan.positions[ranges(offsets_of(plan.counts[:, 0])[:-1], counts[:, 0])], counts, plan.real)


def deal_evenly(positions: Ints, shape: tuple[int, int], filler: int) -> StepPlan:
    """Spreads positions over [micro-step, rank], in order. A batch that gets none has `filler` as padding."""
    batches = shape[0] * shape[1]
    real = len(positions) // batches + (np.arange(batches) < len(positions) % batches).reshape(shape)
    padding = np.full(max(batches - len(positions), 0), filler)
    return StepPlan(np.concatenate([positions, padding]), np.maximum(real, 1), real)


class LastStep(NamedTuple):
    """An epoch's last step, which holds the positions from `start` to `end`."""

    start: int
    end: int

    @classmethod
    def of(cls, step_start: int, step_size: int, pass_end: int, drop_last: bool) -> Self:
        """The last step when steps go on from `step_start`. It lies before that if no step is left."""
        steps = (pass_end - step_start + (0 if drop_last else step_size - 1)) // step_size
        stop = step_start + steps * step_size
        return cls(stop - step_size, min(stop, pass_end))
