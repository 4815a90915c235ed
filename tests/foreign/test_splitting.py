import random

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from samestep import ConfigError, DataError, Topology, TopologyError, prepare
from tests.foreign.helpers import Declared, Rows, TokenBudget, flat, megatron_samplers, on_ranks, over, plain, saved
from tests.support.ranks import run_threads


@settings(max_examples=150)
@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans())
def test_full_batches_equal_accelerates_and_the_tail_loses_no_row(rows, micro, size, split, drop_last):
    assume(rows >= micro * size or not drop_last)

    def sampler():
        order = RandomSampler(range(rows), generator=torch.Generator().manual_seed(5))
        return BatchSampler(order, micro * size if split else micro, drop_last)

    loaders = on_ranks(size, lambda _: over(sampler()), split_batches=split)
    lengths = [len(loader) for loader in loaders]
    ranks, full = [list(loader) for loader in loaders], rows // (micro * size)
    assert lengths == [len(batches) for batches in ranks] == [lengths[0]] * size
    for rank, batches in enumerate(ranks):
        assert batches[:full] == list(BatchSamplerShard(sampler(), size, rank, split))[:full]
        assert all(0 < len(batch) <= micro for batch in batches)
    delivered, kept = flat(list(zip(*ranks, strict=True))), full * micro * size if drop_last else rows
    assert delivered[:kept] == flat(list(sampler()))[:kept]
    assert len(delivered) == max(kept, full * micro * size + size * (kept % (micro * size) > 0))
    assert [loader.position for loader in loaders] == [kept] * size


def test_five_rows_in_split_batches_of_two_give_each_rank_one_row_per_batch():
    loaders = on_ranks(2, lambda _: plain(5, 2), split_batches=True)
    assert [list(loader) for loader in loaders] == [[[0], [2], [4]], [[1], [3], [4]]]
    assert loaders[1].real_samples == 1


def test_three_rows_on_two_ranks_have_the_length_that_is_yielded():
    assert [(len(loader), list(loader)) for loader in on_ranks(2, lambda _: plain(3, 2))] == [(1, [[0, 1]]), (1, [[2]])]


def test_a_distributed_sampler_is_not_split_again_and_gets_its_epoch():
    for rank, loader in enumerate(on_ranks(3, lambda r: plain(20, 2, sampler=DistributedSampler(range(20), 3, r)))):
        bare = plain(20, 2, sampler=DistributedSampler(range(20), 3, rank))
        for epoch in range(3):
            bare.sampler.set_epoch(epoch)
            assert (len(loader), list(loader)) == (len(bare), list(bare))
        assert loader.position == 60


def test_a_batch_sampler_passed_as_sampler_indexes_the_data_with_whole_batches():
    loaders = on_ranks(2, lambda _: DataLoader(torch.arange(8), None, sampler=BatchSampler(range(8), 2, False)))
    assert [[batch.tolist() for batch in loader] for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


@pytest.mark.parametrize(
    ("replicas", "rank", "options", "message"),
    [
        (4, 0, {}, "split over 4 ranks, but the data-parallel group has 2"),
        (2, 1, {}, "built for rank 1, but this is data-parallel rank 0"),
        (2, 0, {"split_batches": True}, "already split"),
        (2, 0, {"already_sharded": False}, "already_sharded is False, but BatchSampler is split over 2"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_at_once(replicas, rank, options, message):
    loader = plain(16, 2, sampler=DistributedSampler(range(16), replicas, rank))
    with pytest.raises(ConfigError, match=message):
        prepare(loader, topology=Topology.simulated(0, 2), **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda rank: over(TokenBudget(30, rank, 2)), {}, "other indices on each rank.*already_sharded=True"),
        (lambda rank: plain(10 + rank, 2), {}, "rows: rank 0 has 10 and rank 1 has 11.*already_sharded=True"),
        (lambda rank: plain(9, 2, shuffle=True, generator=torch.Generator().manual_seed(rank)), {}, "generator"),
        (lambda rank: plain(9, 2, sampler=DistributedSampler(range(9), 2, rank, seed=rank)), {}, "seed: rank 0 has 0"),
        (lambda rank: DataLoader(range(rank, 20, 2), 2), {}, "another row on each rank.*already_sharded=True"),
        (lambda rank: over(Declared(8, 0, 2)), {}, "the same indices on all of them"),
    ],
)
def test_ranks_that_would_lose_or_repeat_rows_all_get_an_error(make, options, message):
    def rank_main(topology):
        with pytest.raises(TopologyError, match=message):
            next(iter(prepare(make(topology.rank), topology=topology, **options)))

    run_threads(2, rank_main)


def test_a_transform_with_a_generator_of_its_own_is_not_taken_for_other_data():
    class Flipping(Rows):
        def __getitem__(self, index):
            return index, self.own.choice("ab")

    def rank_main(topology):
        data = Flipping(8)
        data.own = random.Random(5 * topology.rank)
        return [row for batch in prepare(DataLoader(data, 2, collate_fn=list), topology=topology) for row, _ in batch]

    assert random.Random(0).choice("ab") != random.Random(15).choice("ab")
    assert sorted(flat(run_threads(4, rank_main))) == list(range(8))


def test_an_unknown_sampler_that_is_equal_on_all_ranks_is_dealt_out():
    class Shuffling:
        def __iter__(self):
            return ([i] for i in random.sample(range(12), 12))

    def rank_main(topology):
        random.seed(topology.rank)
        return list(prepare(over(Shuffling()), topology=topology))

    assert sorted(flat(run_threads(3, rank_main))) == list(range(12))


@pytest.mark.parametrize(
    ("make", "already_sharded"),
    [
        (lambda rank: over(TokenBudget(1900, rank, 3), 1900), True),
        (lambda rank: over(Declared(15, rank, 3)), None),
        (lambda rank: plain(6 + 3 * rank, 2), True),
    ],
)
def test_a_sampler_that_splits_itself_goes_on_until_the_longest_rank_ends(make, already_sharded):
    def rank_main(topology):
        loader = prepare(make(topology.rank), topology=topology, already_sharded=already_sharded)
        return len(loader), [(batch, loader.gather(batch)) for batch in loader], saved(loader)

    own = [list(make(rank)) for rank in range(3)]
    longest = max(map(len, own))
    lengths, ranks, states = zip(*run_threads(3, rank_main), strict=True)
    assert len({len(batches) for batches in own}) > 1
    assert lengths == (longest,) * 3
    for batches, got in zip(own, ranks, strict=True):
        assert [batch for batch, _ in got] == (batches * 2)[:longest]
        assert sorted(flat([gathered for _, gathered in got])) == sorted(flat(own))
    assert states == (states[0],) * 3
    assert states[0]["position"] == len(flat(own))


def test_with_drop_last_a_sampler_that_splits_itself_ends_with_the_shortest_rank():
    def rank_main(topology):
        return list(prepare(plain(4 + 3 * topology.rank, 2, drop_last=True), topology=topology, already_sharded=True))

    assert run_threads(2, rank_main) == [[[0, 1], [2, 3]]] * 2


def test_the_last_batches_of_an_unknown_sampler_stay_whole_and_none_is_lost():
    batches = [[0, 1, 2, 3], [4], [5, 6], [7, 8, 9], [10, 11]]
    loaders = on_ranks(3, lambda _: over(batches))
    assert [(len(loader), list(loader)[1]) for loader in loaders] == [(2, [7, 8, 9]), (2, [10, 11]), (2, [7, 8, 9])]
    assert (loaders[2].position, loaders[2].real_samples) == (12, 5)


def test_a_sampler_that_fails_on_one_rank_fails_on_all():
    class Failing(TokenBudget):
        def __iter__(self):
            return iter([[1 // self.rank]])

        __len__ = None

    def rank_main(topology):
        with pytest.raises(DataError, match="Failing failed on rank 0: ZeroDivisionError"):
            list(prepare(over(Failing(9, topology.rank)), topology=topology, already_sharded=True))

    run_threads(2, rank_main)


@pytest.mark.parametrize("rows", [22, 25, 26, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda rows, rank: plain(rows, 8),
        lambda rows, rank: plain(rows, 8, sampler=DistributedSampler(range(rows), 3, rank)),
        lambda rows, rank: over(BatchSamplerShard(plain(rows, 8).batch_sampler, 3, rank)),
        lambda rows, rank: over(BatchSamplerShard(plain(rows, 8).batch_sampler, 3, rank, even_batches=False)),
        lambda rows, rank: over(megatron_samplers().MegatronPretrainingSampler(rows, 0, 8, rank, 3, drop_last=False)),
        lambda rows, rank: over(megatron_samplers().MegatronFullValidationSampler(rows, rank, 3)),
    ],
)
def test_evaluation_gathers_each_row_once(make, rows):
    def rank_main(topology):
        loader = prepare(make(rows, topology.rank), topology=topology)
        return sorted(flat([loader.gather(torch.tensor(batch)).tolist() for batch in loader]))

    assert run_threads(3, rank_main) == [list(range(rows))] * 3


@given(st.integers(4, 20), st.integers(1, 4), st.booleans())
def test_epochs_end_at_whole_steps_and_the_order_goes_on(rows, steps, drop_last):
    loader = prepare(plain(rows, 1, drop_last=drop_last), grad_accum_steps=steps)
    assert loader.drop_last == drop_last
    order = []
    for epoch in range(4):
        length, ends = len(loader), []
        assert loader.epoch == epoch
        for batch in loader:
            order += batch
            ends.append(loader.ends_epoch)
        assert ends == [False] * (length - 1) + [True]
        assert length % steps == 0
        assert 0 <= ((epoch + 1) * rows - len(order)) * (1 if drop_last else -1) < steps
        jumped = prepare(plain(rows, 1, drop_last=drop_last), grad_accum_steps=steps)
        jumped.seek(loader.position)
        assert saved(jumped) == saved(loader)
    assert order == [i % rows for i in range(len(order))]


def test_too_little_data_is_an_error_unless_it_is_repeated():
    for loader in (*on_ranks(2, lambda _: plain(3, 2, drop_last=True)), prepare(over([]))):
        with pytest.raises(DataError, match="does not give each"):
            list(loader)
    loader = prepare(plain(4, 2, drop_last=True), grad_accum_steps=3)
    with pytest.raises(DataError, match="2 batches for each rank, fewer than one step of 3"):
        list(loader)
    loader.change_settings(repeat=True)
    assert [batch[0] for batch, _ in zip(loader, range(5), strict=False)] == [0, 2, 0, 2, 0]


def test_a_data_set_that_grows_between_epochs_is_read_whole():
    data = Rows(4)
    loader = prepare(DataLoader(data, 2, collate_fn=list))
    assert flat(list(loader)) == [0, 1, 2, 3]
    data.count = 6
    assert len(loader) == 3
    assert flat(list(loader)) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_data_that_was_cut_by_rank_is_not_split_again_by_a_distributed_sampler(workers):
    def rank_main(topology):
        sampler = DistributedSampler(range(8), 2, topology.rank)
        dataloader = DataLoader(range(topology.rank, 16, 2), 2, sampler=sampler, num_workers=workers)
        with pytest.raises(TopologyError, match="would lose rows"):
            next(iter(prepare(dataloader, topology=topology)))

    run_threads(2, rank_main)


def test_a_sampler_of_objects_that_splits_itself_is_not_split_again():
    def rank_main(topology):
        sampler = [[{"row": row}] for row in (0, 2 + topology.rank)]
        with pytest.raises(TopologyError, match="other indices on each rank"):
            next(iter(prepare(over(sampler), topology=topology)))

    run_threads(2, rank_main)


def test_the_length_holds_while_the_sampler_has_gone_on_to_its_next_pass():
    class Growing:
        passes = 0

        def __iter__(self):
            yield from ([row] for row in range(len(self)))
            self.passes += 1

        def __len__(self):
            return 3 + self.passes

    loader = prepare(over(Growing()))
    assert [[len(loader) for _ in loader] for _ in range(2)] == [[3] * 3, [4] * 4]


def test_a_sampler_may_refill_one_array():
    class Refilling:
        def __iter__(self):
            batch = np.zeros(1, int)
            for row in range(3):
                batch[:] = row
                yield batch

    assert list(prepare(over(Refilling()))) == [[0], [1], [2]]


def test_single_indices_from_a_batch_sampler_are_named():
    with pytest.raises(ConfigError, match="must yield lists of indices, but yielded 0"):
        list(prepare(over(range(4))))


def test_a_length_that_depends_on_the_other_ranks_is_not_guessed_from_the_pass_before():
    class Uneven(TokenBudget):
        def __iter__(self):
            return iter([[self.rank]] * (3 + self.rank * (2 * self.epoch - 1)))

    def rank_main(topology):
        loader = prepare(over(Uneven(2, topology.rank)), already_sharded=True, topology=topology)
        assert (len(loader), len(list(loader))) == (3, 3)
        with pytest.raises(TypeError, match="not known"):
            len(loader)
        assert [len(loader) for _ in loader] == [4] * 4

    run_threads(2, rank_main)
