import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from samestep import AdapterError, BatchLayout, BatchSizeNotFoundError, ConfigError, Topology, batch_layout, prepare
from tests.foreign.helpers import Declared, Rows, TokenBudget, flat, megatron_samplers, on_ranks, over, plain, saved


class Pairs:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        return iter([[0, 1], [2, 3], [4, 5], [6, 7]])


def test_a_split_sampler_with_only_a_micro_batch_size_gives_all_rows():
    class Mine:
        def __init__(self, rank):
            self.micro_batch_size, self.data_parallel_rank, self.data_parallel_size = 2, rank, 2

        def __iter__(self):
            return ([i, i + 1] for i in range(2 * self.data_parallel_rank, 16, 4))

    for make in (Mine, lambda rank: megatron_samplers().MegatronPretrainingSampler(16, 0, 2, rank, 2)):
        loaders = on_ranks(2, lambda rank, make=make: over(make(rank)))
        assert sorted(flat([list(loader) for loader in loaders])) == list(range(16))
        assert [loader.total_batch_size for loader in loaders] == [4, 4]


def test_a_sampler_without_a_size_trains_saves_and_resumes():
    loader = prepare(over(TokenBudget(30)))
    loader.configure(micro_batch_size=8, grad_accum_steps=1, topology=Topology.of())
    first = next(iter(loader))
    resumed = prepare(over(TokenBudget(30)))
    resumed.load_state_dict(saved(loader))
    assert [first, *resumed] == list(TokenBudget(30))
    assert (loader.position, resumed.position) == (len(first), 30)


@pytest.mark.parametrize(
    ("needed_by", "ask"),
    [
        ("total_batch_size", lambda loader: prepare(loader).total_batch_size),
        ("seek", lambda loader: prepare(loader).seek(4)),
        ("split_batches=True", lambda loader: prepare(loader, split_batches=True)),
        ("batch_layout", batch_layout),
    ],
)
def test_an_unknown_size_is_an_error_that_says_how_to_declare_it(needed_by, ask):
    with pytest.raises(BatchSizeNotFoundError, match=rf"{needed_by}.*TokenBudget.*batch_layout\(\).*batch_size=\.\.\."):
        ask(over(TokenBudget(30)))


def test_a_size_is_never_guessed_from_batches():
    loader = prepare(over(Pairs()))
    assert len(list(loader)) == 4
    with pytest.raises(BatchSizeNotFoundError):
        _ = loader.total_batch_size


@pytest.mark.parametrize(
    ("sampler", "argument"),
    [
        (BatchSampler(SequentialSampler(range(8)), 2, False), None),
        (Declared(8), None),
        (Pairs(batch_size=np.int64(2)), None),
        (Pairs(micro_batch_size=2), 2),
        (Pairs(), 2),
    ],
)
def test_every_way_to_declare_a_size_serves_totals_splits_and_seeks(sampler, argument):
    assert prepare(over(sampler), batch_size=argument).total_batch_size == 2
    dealt = on_ranks(2, lambda _: over(sampler), batch_size=argument, grad_accum_steps=2)[0]
    assert (dealt.total_batch_size, dealt.global_batch_size, saved(dealt)["batch_size"]) == (4, 8, 2)
    cut = on_ranks(2, lambda _: over(sampler), batch_size=argument, split_batches=True)[1]
    cut.seek(8 + 4)
    assert (cut.total_batch_size, cut.epoch, list(cut)) == (2, 1, [[5], [7]])


def test_batch_layout_takes_samplers_and_loaders():
    distributed = DistributedSampler(range(9), 3, 1)
    assert batch_layout(plain(9, 4)) == BatchLayout(4)
    assert batch_layout(plain(9, 4, sampler=distributed)) == BatchLayout(4, sharded_over=3)
    assert batch_layout(DataLoader(range(9), None, sampler=BatchSampler(distributed, 2, True))) == BatchLayout(2, 3)
    assert batch_layout(on_ranks(2, lambda _: plain(9, 4))[0]) == BatchLayout(4, 2)


def test_a_samplers_own_layout_comes_before_the_adapter():
    class Doubled(BatchSampler):
        def batch_layout(self):
            return BatchLayout(2 * self.batch_size)

    assert batch_layout(Doubled(range(8), 2, False)) == BatchLayout(4)
    with pytest.raises(AdapterError, match=r"must return a samestep\.BatchLayout, but returned 4"):
        batch_layout(Pairs(batch_layout=lambda: 4))


def test_sizes_that_contradict_each_other_are_errors_with_the_numbers():
    with pytest.raises(ConfigError, match="BatchSampler says 4, the batch_size argument says 6"):
        prepare(plain(20, 4), batch_size=6)
    with pytest.raises(ConfigError, match=r"micro-batch size is 8.*batches of 4"):
        prepare(plain(20, 4)).configure(micro_batch_size=8)
    with pytest.raises(ConfigError, match="batches of 4 into 3 equal parts"):
        on_ranks(3, lambda _: plain(20, 4), split_batches=True)
    with pytest.raises(ConfigError, match="batch of 2 samples, but its batch size is said to be 1"):
        list(prepare(over(Pairs(batch_size=1))))


def test_a_refused_configure_changes_nothing():
    loader = prepare(plain(8, 4), split_batches=True)
    with pytest.raises(ConfigError, match=r"is 4.*batches of 2"):
        loader.configure(micro_batch_size=4, topology=Topology.simulated(1, 2))
    assert next(iter(loader)) == [0, 1, 2, 3]
    loader.configure(micro_batch_size=2, topology=Topology.simulated(1, 2))
    assert list(loader) == [[6, 7]]


def test_a_data_set_of_ready_batches_has_only_a_declared_size():
    def make(_):
        return DataLoader(torch.arange(15).reshape(5, 3), batch_size=None)

    with pytest.raises(BatchSizeNotFoundError):
        _ = prepare(make(0)).total_batch_size
    loaders = on_ranks(2, make, batch_size=3)
    assert [[int(batch[0]) for batch in loader] for loader in loaders] == [[0, 6, 12], [3, 9, 12]]
    assert (loaders[0].position, loaders[0].real_samples) == (15, 3)
    with pytest.raises(ConfigError, match="cannot cut the single indices"):
        list(on_ranks(3, make, batch_size=3, split_batches=True)[0])


class OwnIteration(DataLoader):
    def __iter__(self):
        return (batch + 1 for batch in super().__iter__())


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (Rows(4), {}, "Expected a torch DataLoader, but got a Rows"),
        (OwnIteration(range(4)), {}, "OwnIteration has an __iter__ of its own"),
        (
            DataLoader(range(4), 2, sampler=megatron_samplers().MegatronPretrainingSampler(4, 0, 2, 0, 1)),
            {},
            "batch_sampler=",
        ),
        (plain(4, 2), {"batch_size": 0}, "'batch_size' must be"),
        (plain(4, 2), {"seed": -1}, "'seed' must be"),
        (plain(4, 2), {"split_batches": "no"}, "'split_batches' must be true or false"),
        (plain(4, 2), {"lanes": 2}, "only on a stream"),
    ],
)
def test_bad_arguments_are_named(loader, options, message):
    with pytest.raises(ConfigError, match=message):
        prepare(loader, **options)
