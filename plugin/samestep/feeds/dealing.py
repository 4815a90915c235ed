"""Chooses the plan of the coming steps: the plain deal, a balanced one, or the rest of a step that was begun."""

import numpy as np

from samestep.feeds.feed import NextStep
from samestep.order.arrays import Ints
from samestep.order.balancing import deal_by_cost
from samestep.order.steps import StepPlan, Work, deal_evenly
from samestep.runtime.settings import Settings


def plan_steps(step: NextStep, end: int, settings: Settings, work: Work | None) -> StepPlan:
    """The micro-batches from a step to the position `end`. Balancing needs the `work` of all these positions."""
    sizes, rest = step.sizes, step.rest
    if rest:
        # Under the sizes and the balance that began the step, it goes on as if it had never been interrupted.
        if settings.balance and end - step.start <= sizes.step and rest.micro_steps < sizes.grad_accum_steps:
            plan = _balanced(step, end, settings, work)
            done = sizes.grad_accum_steps - rest.micro_steps
            if plan.taken is not None and plan.taken[done - 1] == rest.taken:
                return plan.after(done)
        left = [position for position in range(step.start, end) if not rest.taken >> position - step.start & 1]
        plan = deal_evenly(np.array(left, np.int64), (rest.micro_steps, sizes.ranks), step.start)
        return plan._replace(work=work, taken=_taken(plan, step.start, end, rest.taken))
    if settings.balance:
        return _balanced(step, end, settings, work)
    return settings.deal(step.start, end, sizes).after(step.done)._replace(work=work)


def _balanced(step: NextStep, end: int, settings: Settings, work: Work | None) -> StepPlan:
    assert work
    plans, taken = [], []
    for start in range(step.start, end, step.sizes.step):
        stop = min(start + step.sizes.step, end)
        plans.append(deal_by_cost(work.between(start, stop), step.sizes, settings.layout, settings.model_width))
        taken += _taken(plans[-1], start, stop, 0)
    positions, counts, real = map(np.concatenate, zip(*(plan[:3] for plan in plans), strict=True))
    return StepPlan(positions, counts, real, work, taken)


def _taken(plan: StepPlan, start: int, end: int, before: int) -> list[int]:
    """`StepPlan.taken` for the plan of one step."""
    flags, taken = np.zeros(end - start, bool), []
    for number in range(len(plan.counts)):
        samples: Ints = plan.real_positions(number) - start
        flags[samples] = True
        taken.append(before | int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little"))
    return taken
