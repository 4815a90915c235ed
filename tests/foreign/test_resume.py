import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from samestep import ConfigError, DataError, StateError, Topology, prepare
from tests.foreign.helpers import Declared, TokenBudget, flat, megatron_samplers, on_ranks, over, plain, saved, take
from tests.support.ranks import run_threads


class Restless:
    """Carries all kinds of state from pass to pass, and yields one list again and again."""

    def __init__(self, seed=0):
        self.buckets, self.passes = [list(range(7)), list(range(7, 14))], 0
        self.python, self.numpy = random.Random(seed), np.random.default_rng(seed)

    def __iter__(self):
        self.python.shuffle(self.buckets[self.passes % 2])
        self.numpy.shuffle(self.buckets[1])
        batch = []
        for pair in zip(*self.buckets, strict=True):
            batch[:] = pair
            yield batch
        self.passes += 1


def seeded(**options):
    return plain(13, 2, shuffle=True, generator=torch.Generator().manual_seed(3), **options)


LOADERS = [
    lambda: plain(13, 2),
    lambda: plain(13, 2, shuffle=True, drop_last=True),
    seeded,
    lambda: over(TokenBudget(25)),
    lambda: over(Restless()),
]


@pytest.mark.parametrize("make", [seeded, lambda: over(Restless())])
def test_the_order_is_the_bare_loaders_in_every_epoch(make):
    loader, bare = prepare(make()), make()
    assert [list(loader) for _ in range(3)] == [list(bare) for _ in range(3)]


@settings(max_examples=60)
@given(
    st.sampled_from(LOADERS), st.integers(1, 2), st.integers(1, 3), st.lists(st.integers(0, 9), min_size=1, max_size=4)
)
def test_chains_of_resumes_equal_an_unbroken_run_and_load_no_skipped_row(make, size, steps, stretches):
    def start():
        dataloader = make()
        return dataloader.dataset, on_ranks(size, lambda _: dataloader, grad_accum_steps=steps)[-1]

    unbroken = start()[1]
    state = saved(unbroken)
    for count in stretches:
        data, loader = start()
        loader.load_state_dict(state)
        batches = take(loader, count)
        assert batches == take(unbroken, count)
        assert data.loaded == flat(batches)
        state = saved(loader)
        assert state == saved(unbroken)


@pytest.mark.parametrize("make", LOADERS)
def test_a_running_loader_can_go_back(make):
    loader = prepare(make(), repeat=True)
    iterator = iter(loader)
    for _ in range(16):
        next(iterator)
    state, expected = saved(loader), [next(iterator) for _ in range(20)]
    loader.load_state_dict(state)
    assert [next(iterator) for _ in range(20)] == expected


def test_a_state_saved_in_the_second_epoch_goes_on_with_its_order():
    loader, resumed = prepare(plain(64, 4, shuffle=True)), prepare(plain(64, 4, shuffle=True))
    first, begun = list(loader), take(loader, 3)
    resumed.load_state_dict(saved(loader))
    rest = list(resumed)
    assert rest == list(loader)
    assert begun + rest != first
    assert sorted(flat(begun + rest)) == list(range(64))


def test_a_generator_that_others_draw_from_does_not_disturb_the_order():
    dataloader, alone = seeded(), prepare(seeded())
    loader = prepare(dataloader)
    for _ in range(3):
        before = dataloader.generator.get_state()
        assert list(loader) == list(alone)
        assert torch.equal(dataloader.generator.get_state(), before)
        torch.rand(1, generator=dataloader.generator)


def test_a_sampler_that_splits_itself_resumes_on_every_rank():
    def rank_main(topology):
        def make():
            return prepare(over(TokenBudget(40, topology.rank, 2)), already_sharded=True, topology=topology)

        loader, resumed = make(), make()
        take(loader, 13)
        resumed.load_state_dict(state := saved(loader))
        assert take(resumed, 20) == take(loader, 20)
        return state

    first, second = run_threads(2, rank_main)
    assert first == second


@pytest.mark.parametrize(
    "make",
    [
        lambda rank, size: plain(100, 16 // size, shuffle=True, drop_last=True),
        lambda rank, size: plain(96, 16 // size, sampler=DistributedSampler(range(96), size, rank)),
        lambda rank, size: over(megatron_samplers().MegatronPretrainingSampler(100, 0, 16 // size, rank, size)),
    ],
)
def test_a_state_from_8_ranks_gives_the_same_steps_on_16_and_on_1(make):
    def steps(loaders):
        return [sorted(flat(step)) for step in zip(*(take(loader, 8) for loader in loaders), strict=True)]

    eight = on_ranks(8, lambda rank: make(rank, 8))
    steps(eight)
    state, expected = saved(eight[0]), steps(eight)
    for size in (16, 1):
        loaders = on_ranks(size, lambda rank, size=size: make(rank, size))
        for loader in loaders:
            loader.load_state_dict(state)
        assert steps(loaders) == expected


def test_another_batch_size_goes_on_with_the_next_row():
    loader, resumed = prepare(plain(10, 3, drop_last=True)), prepare(plain(10, 4, drop_last=True))
    take(loader, 1)
    resumed.load_state_dict(saved(loader))
    assert (len(resumed), list(resumed)) == (1, [[3, 4, 5, 6]])
    take(loader, 1)
    wide = prepare(plain(10, 5, drop_last=True))
    wide.load_state_dict(saved(loader))
    assert (wide.epoch, len(wide), list(wide)) == (1, 2, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda size: over(TokenBudget(40)), "order of TokenBudget depends on them"),
        (lambda size: over(Declared(40, 0, size)), "order of Declared depends on them"),
        (lambda size: plain(40, 2, sampler=DistributedSampler(range(40), size, 0)), "multiple of 3 samples, not at 4"),
    ],
)
def test_another_rank_count_is_refused_where_the_order_does_not_allow_it(make, reason):
    loader, other = (prepare(make(size), topology=Topology.simulated(0, size)) for size in (2, 3))
    take(loader, 1)
    before = saved(other)
    with pytest.raises(StateError, match=rf"rank count was 2 and is now 3.*{reason}.*samestep\.Loader"):
        other.load_state_dict(saved(loader))
    assert saved(other) == before


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: prepare(plain(14, 2, shuffle=True)), "rows was 13 and is now 14"),
        (lambda: prepare(plain(13, 2, shuffle=True), seed=1), "seed was 0 and is now 1"),
        (lambda: prepare(plain(13, 2)), "order was 'random' and is now 'sequential'"),
        (lambda: prepare(seeded()), "generator was None"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(other, message):
    with pytest.raises(StateError, match=message):
        other().load_state_dict(saved(prepare(plain(13, 2, shuffle=True))))


@pytest.mark.parametrize(
    "kind",
    [
        list,
        lambda rows: TensorDataset(torch.tensor(rows)),
        lambda rows: Subset(range(99), rows),
        lambda rows: datasets.Dataset.from_dict({"x": rows}).with_transform(dict),
    ],
)
def test_a_state_of_other_rows_is_refused_where_reading_them_runs_no_user_code(kind):
    state = saved(prepare(DataLoader(kind(range(20)), 2)))
    prepare(DataLoader(kind(range(20)), 2)).load_state_dict(state)
    with pytest.raises(StateError, match="digest of sample rows"):
        prepare(DataLoader(kind(range(1, 21)), 2)).load_state_dict(state)


@pytest.mark.parametrize("batches", [2, 7, 14])
def test_an_unknown_sampler_with_another_order_is_caught_before_the_first_batch(batches):
    loader, other = prepare(over(Restless(1))), prepare(over(Restless(2)))
    take(loader, batches)
    other.load_state_dict(saved(loader))
    for _ in range(2):
        with pytest.raises(StateError, match="Restless does not yield the indices that it did"):
            next(iter(other))


def test_sequential_orders_jump_in_constant_time():
    far = 10**15
    for dataloader in (plain(far, 2), over(megatron_samplers().MegatronPretrainingSampler(far, 0, 2, 0, 1), far)):
        loader = prepare(dataloader)
        loader.seek(far * 1000 + far // 2)
        assert (loader.epoch, take(loader, 1)) == (1000, [[far // 2, far // 2 + 1]])


def test_a_resume_at_step_200_000_transforms_no_skipped_row():
    dataloader = plain(30_000, 4, shuffle=True)
    loader = prepare(dataloader)
    loader.seek(800_000)
    assert flat(take(loader, 1)) == dataloader.dataset.loaded
    assert loader.epoch == 26


def test_a_seek_into_a_batch_is_refused_where_the_sampler_cannot_start_there():
    for dataloader in (
        over(Declared(8)),
        over(megatron_samplers().MegatronPretrainingRandomSampler(None, 8, 0, 2, 0, 1, True)),
    ):
        loader = prepare(dataloader)
        with pytest.raises(ConfigError, match="position 3, which is inside a micro-step of 2"):
            loader.seek(3)
        assert len(list(loader)) == 4


@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (StopIteration, (DataError, RuntimeError))])
def test_a_batch_that_failed_comes_again(error, raised):
    failures = [error()]

    def collate(rows):
        if rows[0] == 2 and failures:
            raise failures.pop()
        return rows

    loader = prepare(DataLoader(range(6), 2, collate_fn=collate))
    with pytest.raises(raised):
        list(loader)
    assert (loader.position, list(loader)) == (2, [[2, 3], [4, 5]])


@pytest.mark.parametrize(("name", "make"), [("shuffled", LOADERS[1]), ("seeded", seeded), ("unknown", LOADERS[3])])
def test_states_of_the_first_release_still_resume(name, make):
    golden = json.loads(Path(__file__).with_name("golden.json").read_text())[name]
    loader = on_ranks(2, lambda _: make())[1]
    loader.load_state_dict(golden["state"])
    assert take(loader, 4) == golden["next"]
