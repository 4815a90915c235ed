"""Guarantees 2 to 6 as properties, with threads as ranks."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from samestep import Loader, Pack, Topology, mix
from tests.support.data import Files, Job, NoisyRows, document, in_order, noisy, parquet_stream, samples_of
from tests.support.ranks import run_threads

jobs = st.builds(Job, st.integers(1, 8), st.integers(1, 3), st.integers(1, 3))
sizes = st.lists(st.sampled_from([0, 1, 2, 5, 11, 30, 47]), min_size=1, max_size=9)
filters = st.sampled_from([lambda row: True, lambda row: row["id"] % 3 > 0, lambda row: not 5 < row["id"] < 45])
streams = st.builds(Files, sizes, filters, st.booleans(), st.booleans()).filter(lambda s: len(s.ids()) > 2)
indexed = st.integers(3, 600).map(lambda count: [document(n) for n in range(count)])
orders = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 3),
        "shuffle": st.booleans(),
        "lanes": st.sampled_from([1, 2, 3, 64]),
        "shuffle_buffer": st.sampled_from([1, 6, 25, 8192]),
    }
)
packs = st.none() | st.builds(Pack, st.sampled_from([1, 5, 16]), method=st.sampled_from(["concat", "best_fit"]))
skips = st.lists(st.tuples(st.integers(0, 80), st.integers(1, 60)).map(lambda p: (p[0], sum(p))), max_size=3)
mixes = st.lists(st.tuples(streams | indexed, st.sampled_from([0.05, 1, {0: 3, 20: 0.5}])), min_size=2, max_size=3).map(
    lambda sources: mix({f"s{i}": source for i, source in enumerate(sources)})
)


def ids_of(data):
    return data.ids() if isinstance(data, Files) else [row["id"] for row in data]


@settings(max_examples=60)
@given(streams | indexed | mixes, orders, packs, skips, st.lists(st.tuples(jobs, st.integers(0, 7)), max_size=4))
def test_any_chain_of_jobs_and_resumes_trains_on_one_order(data, order, pack, skip, chain):
    options = {**order, "pack": pack, "repeat": True}
    trained, state = [], None
    for job, batches in chain:
        samples, state = job.run(data, batches, state, skip=skip, **options)
        trained += samples
    everything, _ = Job().run(data, len(trained) + sum(stop - start for start, stop in skip), **options)
    kept = [sample for i, sample in enumerate(everything) if not any(start <= i < stop for start, stop in skip)]
    assert trained == kept[: len(trained)]


@settings(max_examples=48)
@given(streams | indexed, orders, jobs)
def test_an_epoch_reads_and_delivers_each_row_once_and_all_ranks_end_together(data, order, job):
    def rank(topology):
        loader = job.loader(data, topology, drop_last=False, **order)
        gathered = [loader.gather(samples_of(batch)) for batch in loader]
        return gathered, loader.position, loader.epoch

    results = run_threads(job.ranks, rank)
    gathered, position, epoch = results[0]
    assert all(each == results[0] for each in results)
    assert sorted(in_order([gathered])) == ids_of(data)
    assert (position, epoch) == (len(ids_of(data)), 1)
    assert len(gathered) == -(-position // job.step_size) * job.grad_accum_steps
    if isinstance(data, Files):
        assert sorted(data.read_ids) == list(range(sum(map(len, data.content))))


@settings(max_examples=36)
@given(streams | indexed, orders, jobs)
def test_rows_left_over_by_an_epoch_open_the_next(data, order, job):
    count = len(ids_of(data))
    assume(count >= job.step_size)

    def rank(topology):
        loader = job.loader(data, topology, **order)
        return [[samples_of(batch) for batch in loader] for _ in range(3)]

    epochs = [in_order(per_rank) for per_rank in zip(*run_threads(job.ranks, rank), strict=True)]
    assert list(np.cumsum([len(epoch) for epoch in epochs])) == [
        count * n - count * n % job.step_size for n in (1, 2, 3)
    ]
    trained = in_order([epochs])
    assert sorted(trained[:count]) == sorted(trained[count : 2 * count]) == ids_of(data)
    assert trained == Job().run(data, len(trained), repeat=True, **order)[0]


@settings(max_examples=48)
@given(streams | indexed, orders, packs, skips, jobs, st.booleans(), st.integers(0, 40))
def test_a_resume_after_any_batch_keeps_the_epochs_as_they_were(data, order, pack, skip, job, drop_last, stop):
    assume(not drop_last or (pack is None and len(ids_of(data)) >= job.step_size))
    topology = Topology.simulated(job.ranks - 1, job.ranks)

    def run(state):
        loader = job.loader(data, topology, drop_last=drop_last, pack=pack, skip=skip, **order)
        if state:
            loader.load_state_dict(state)
        seen = []
        while loader.epoch < 3 and len(seen) < 100:
            seen += [((loader.epoch, samples_of(batch)), loader.state_dict()) for batch in loader]
        return seen

    unbroken = run(None)
    assume(unbroken)
    stop %= len(unbroken)
    rest = [batch for batch, _ in unbroken[stop + 1 :]]
    assert [batch for batch, _ in run(unbroken[stop][1])][: len(rest)] == rest


@settings(max_examples=24)
@given(streams | indexed | mixes, orders, packs, skips, st.integers(0, 150))
def test_seek_and_samples_find_any_place_in_the_order(data, order, pack, skip, position):
    options = {**order, "pack": pack, "skip": skip, "repeat": True}
    expected = Job().run(data, position + 3, **options)[0]
    loader = Loader(data, 3, **options)
    loader.seek(position)
    assert samples_of(next(iter(loader))) == expected[position:]
    found = [sample.row for bounds in loader.step_range(loader.step - 1) for sample in loader.samples(*bounds)]
    assert [row["id"] if pack is None else tuple(row["input_ids"].tolist()) for row in found] == expected[position:]


@pytest.mark.parametrize("kind", ["arrow", "python"])
def test_real_parquet_files_resume_through_other_ranks_and_workers(tmp_path, kind):
    data = parquet_stream(tmp_path, [100, 0, 60, 3, 31])
    data = data.filter(lambda row: not 100 <= row["id"] < 160) if kind == "python" else data
    options = {"lanes": 3, "shuffle_buffer": 24}
    trained, state = [], None
    for job, batches in [(Job(2, 3), 5), (Job(1, 4, 2, 3), 30), (Job(8, 1), 9), (Job(3, 2, 1, 1), 40), (Job(5, 2), 8)]:
        samples, state = job.run(data, batches, state, **options)
        trained += samples
    assert trained == Job().run(data, len(trained), **options)[0]
    plain = [n for n in range(194) if kind == "arrow" or not 100 <= n < 160]
    assert Counter(trained[: 2 * len(plain)]) == Counter(plain * 2)


def generator_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize(
    "data", [NoisyRows(), Files([13, 0, 11], change=noisy), Files([24], change=noisy, marks=False)]
)
def test_random_transforms_draw_the_same_in_any_job_and_leave_training_generators_alone(data):
    before, options = generator_states(), {"shuffle_buffer": 6, "repeat": True}
    unbroken, _ = Job().run(data, 60, **options)
    assert len(set(unbroken)) == 60, "every pass draws anew"
    trained, state = [], None
    for job, batches in [(Job(1, 5), 1), (Job(1, 2, 2, 2), 8), (Job(3, 1), 7), (Job(1, 6, 1, 3), 3)]:
        samples, state = job.run(data, batches, state, **options)
        trained += samples
    assert trained == unbroken
    assert generator_states() == before


@pytest.mark.parametrize("data", [[document(n) for n in range(24)], Files([13, 11])], ids=["indexed", "stream"])
def test_a_random_collate_fn_draws_the_same_after_a_resume(data):
    def collate(rows):
        return {"id": torch.tensor([noisy(row)["id"] for row in rows])}

    before = generator_states()
    first, state = Job(1, 4).run(data, 4, collate_fn=collate)
    rest, _ = Job(2, 4, 1, 1).run(data, 3, state, collate_fn=collate)
    assert first + rest == Job(1, 4).run(data, 10, collate_fn=collate)[0]
    assert generator_states() == before
