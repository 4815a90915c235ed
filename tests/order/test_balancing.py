import numpy as np
import pytest

from samestep import Balance, ConfigError
from samestep.order.balancing import deal_by_cost, waste
from samestep.order.steps import Sizes, Work, deal_in_order

HIDDEN = 256


def rows(lengths, start=0):
    lengths = np.asarray(lengths)
    return Work(start, lengths, lengths**2, np.maximum(lengths, 1), lengths)


def packed(random, count, size, start=0):
    documents = [
        np.diff(np.unique([0, size, *random.integers(0, size, random.geometric(0.3) - 1)])) for _ in range(count)
    ]
    full = np.full(count, size)
    return Work(start, full, np.array([(each**2).sum() for each in documents]), full, full)


def batches_of(plan):
    return np.split(plan.positions, plan.counts.cumsum()[:-1])


def step_time(plan, work, layout):
    """The sum over micro-steps of the dearest batch's cost, worked out batch by batch."""
    costs = []
    for samples in (batch - work.start for batch in batches_of(plan)):
        if layout == "padded":
            width = work.widths[samples].max()
            costs.append(len(samples) * (6 * HIDDEN * width + width**2))
        else:
            costs.append((6 * HIDDEN * work.tokens[samples] + work.squares[samples]).sum())
    return np.reshape(costs, plan.counts.shape).max(axis=1).sum()


@pytest.mark.parametrize("layout", ["flat", "padded", "packed"])
def test_a_plan_keeps_the_samples_the_micro_steps_and_the_memory_of_any_step(layout):
    random = np.random.default_rng(0)
    for _ in range(400):
        sizes = Sizes(*random.integers(1, 6, 3).tolist())
        count = sizes.step if random.random() < 0.7 else random.integers(1, sizes.step + 1)
        lengths = random.lognormal(random.uniform(0, 6), random.choice([0, 0.3, 2]), count).astype(np.int64)
        work = packed(random, count, 64, 17) if layout == "packed" else rows(lengths, 17)
        plan = deal_by_cost(work, sizes, layout, HIDDEN)
        assert plan.counts.shape == (sizes.grad_accum_steps, sizes.ranks)
        real = [batch[:kept] for batch, kept in zip(batches_of(plan), plan.real.ravel(), strict=True)]
        assert sorted(np.concatenate(real)) == list(range(17, 17 + count))
        assert ((plan.real == plan.counts) | (plan.real == 0)).all(), "a batch mixes samples with padding"
        for widths in (work.widths[batch - 17] for batch in batches_of(plan)):
            held = widths.max() * len(widths) if layout == "padded" else widths.sum()
            assert 0 < held <= sizes.micro_batch_size * work.widths.max()
        if layout == "packed" and count == sizes.step:
            assert (plan.counts == sizes.micro_batch_size).all()


@pytest.mark.parametrize("sizes", [Sizes(8, 8, 4), Sizes(64, 4, 2), Sizes(2, 16, 1)])
def test_flat_chat_rows_come_close_to_the_mean_cost_or_to_what_the_longest_row_forces(sizes):
    random, taken, bound = np.random.default_rng(1), 0, 0
    for _ in range(10):
        work = rows(random.lognormal(np.log(450), 0.9, sizes.step).clip(1, 4096).astype(np.int64))
        costs = 6 * HIDDEN * work.tokens + work.squares
        taken += step_time(deal_by_cost(work, sizes, "flat", HIDDEN), work, "flat")
        bound += max(costs.sum() / sizes.ranks, costs.max())
    assert taken < 1.03 * bound


@pytest.mark.parametrize("layout", ["flat", "padded", "packed"])
def test_a_balanced_step_never_takes_longer_than_the_plain_one(layout):
    random = np.random.default_rng(2)
    for _ in range(300):
        sizes = Sizes(*random.integers(1, 5, 3).tolist())
        lengths = random.lognormal(5, random.choice([0.05, 1]), sizes.step).astype(np.int64) + 1
        work = packed(random, sizes.step, 4096) if layout == "packed" else rows(lengths)
        plain = step_time(deal_in_order(0, sizes.step, sizes), work, layout if layout == "packed" else "padded")
        assert step_time(deal_by_cost(work, sizes, layout, HIDDEN), work, layout) <= 1.02 * plain


def test_single_packed_samples_get_the_best_plan_there_is():
    random = np.random.default_rng(3)
    for _ in range(100):
        sizes = Sizes(int(random.integers(1, 9)), 1, int(random.integers(1, 9)))
        work = packed(random, sizes.step, 4096)
        best = np.sort(6 * HIDDEN * work.tokens + work.squares)[:: -sizes.ranks].sum()
        assert step_time(deal_by_cost(work, sizes, "packed", HIDDEN), work, "packed") == best


def test_waste_counts_padding_and_the_slowest_rank():
    work, sizes = rows([1, 3, 2, 2]), Sizes(2, 2, 1)
    figures = waste(deal_in_order(0, 4, sizes), work, "padded", 1)
    assert figures == pytest.approx({"padding": 0.2, "imbalance": 27 / ((27 + 16) / 2)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "falt"}, "Did you mean 'flat'"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"hidden_size": 7e9}, "hidden"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Balance(**options)
