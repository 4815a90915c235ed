"""Step plans, and that a new way to deal a step is one function."""

from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from samestep import Loader, Pack, prepare
from samestep.order.steps import Sizes, StepPlan, deal_in_order, deal_with_short_tail
from tests.support.data import Files, Job, document, samples_of
from tests.support.ranks import run_threads

small = st.integers(1, 4)


@given(st.integers(0, 50), st.integers(1, 70), st.builds(Sizes, small, small, small), st.booleans())
def test_a_plan_has_each_position_once_and_pads_only_from_the_last_step(start, count, sizes, short):
    plan = (deal_with_short_tail if short else deal_in_order)(start, start + count, sizes)
    real, padding = {}, []
    for rank in range(sizes.ranks):
        positions = plan.of_ranks(slice(rank, rank + 1)).tolist()
        for number, batch in enumerate(plan.batches(rank)):
            real[number, rank] = positions[batch][: plan.real[number, rank]]
            padding += positions[batch][plan.real[number, rank] :]
            assert positions[batch]
    assert list(chain.from_iterable(real[place] for place in sorted(real))) == list(range(start, start + count))
    assert len(plan.counts) % sizes.grad_accum_steps == 0
    assert all(start + count - count % sizes.step <= position < start + count for position in padding)
    assert sum(each.samples for each in plan.micro_steps(0)) == count


def deal_backwards_and_unevenly(start, end, sizes):
    """Each step is reversed, and its first micro-batch gives a sample to its last."""
    counts = np.full(((end - start) // sizes.step, sizes.grad_accum_steps * sizes.ranks), sizes.micro_batch_size)
    counts[:, 0] -= 1
    counts[:, -1] += 1
    counts = counts.reshape(-1, sizes.ranks)
    return StepPlan(np.arange(start, end).reshape(-1, sizes.step)[:, ::-1].ravel(), counts, counts)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([document(n) for n in range(50)], {}),
        (Files([30, 9, 14]), {"shuffle_buffer": 20}),
        (Files([30, 9, 14], arrow=True), {"shuffle_buffer": 20, "pack": Pack(5)}),
    ],
    ids=["indexed", "stream", "packed"],
)
def test_both_feeds_follow_another_way_to_deal_also_across_a_resume_inside_a_step(data, options):
    job = Job(2, 3, 2)

    def train(topology):
        batches, state = [], None
        for count in (3, 5):
            loader = job.loader(data, topology, repeat=True, **options)
            loader.change_settings(deal=deal_backwards_and_unevenly)
            if state:
                loader.load_state_dict(state)
            batches += map(samples_of, islice(loader, count))
            state = loader.state_dict()
        assert (loader.position, loader.step) == (48, 4)
        return batches

    first, second = run_threads(2, train)
    assert [len(batch) for batch in first[:2] + second[:2]] == [2, 3, 3, 4]
    order = Job().run(data, 48, repeat=True, **options)[0]
    expected = [sample for step in range(4) for sample in reversed(order[12 * step : 12 * step + 12])]
    assert [sample for pair in zip(first, second, strict=True) for sample in chain(*pair)] == expected


def test_gather_follows_another_way_to_deal():
    def evaluate(topology):
        loader = Loader(range(12), 3, shuffle=False, drop_last=False, topology=topology)
        loader.change_settings(deal=deal_backwards_and_unevenly)
        return [loader.gather(batch).tolist() for batch in loader]

    assert run_threads(2, evaluate) == [[[5, 4, 3, 2, 1, 0], [11, 10, 9, 8, 7, 6]]] * 2


@pytest.mark.parametrize("data", [list(range(10)), Files([10])], ids=["indexed", "stream"])
def test_the_padding_follows_a_change_of_the_accumulation(data):
    loader = Loader(data, 2, grad_accum_steps=2, shuffle=False, drop_last=False)
    running = iter(loader)
    list(islice(running, 4))
    loader.configure(grad_accum_steps=3)
    assert [loader.real_samples for _ in running] == [None, 0, 0]


def test_a_prepared_stream_on_one_rank_ends_in_a_short_batch():
    class Rows(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    loader = prepare(DataLoader(Rows(), 4))
    assert [(batch.tolist(), loader.gather(batch).tolist()) for batch in loader] == [
        (batch.tolist(),) * 2 for batch in DataLoader(Rows(), 4)
    ]
