import pytest
import torch
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler, prepare_data_loader, skip_first_batches
from deepspeed.runtime.dataloader import DeepSpeedDataLoader, RepeatingLoader
from torch.utils import data
from torch.utils.data import BatchSampler
from transformers import trainer_pt_utils as hf

from samestep import BatchLayout, BatchSizeNotFoundError, ConfigError, StateError, Topology, batch_layout, prepare
from samestep.foreign import LoaderParts
from samestep.testing import check_sampler
from tests.foreign.helpers import (
    Declared,
    Rows,
    TokenBudget,
    flat,
    megatron_samplers,
    on_ranks,
    over,
    plain,
    saved,
    take,
)

N = 25
LENGTHS = [i * 7 % 11 + 1 for i in range(N)]
NEWEST, OLDER, BRIDGE = (megatron_samplers(release) for release in ("newest", "0.20", "bridge"))


def generator():
    return torch.Generator().manual_seed(1)


def renamed(cls):
    return type("MySampler", (), {name: value for name, value in vars(cls).items() if callable(value)})


class Backwards(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class BackwardsBatches(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


class BackwardsMegatron(NEWEST.MegatronPretrainingSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


INDEX_SAMPLERS = {
    "sequential": lambda r, s: data.SequentialSampler(range(N)),
    "random": lambda r, s: data.RandomSampler(range(N)),
    "random with a generator": lambda r, s: data.RandomSampler(range(N), True, N + 2, generator()),
    "subset": lambda r, s: data.SubsetRandomSampler(range(5, N)),
    "weighted": lambda r, s: data.WeightedRandomSampler(LENGTHS, N),
    "distributed": lambda r, s: data.DistributedSampler(range(N), s, r),
    "distributed, dropping": lambda r, s: data.DistributedSampler(range(N), s, r, drop_last=True),
    "subclass": lambda r, s: Backwards(range(N), s, r),
    "list": lambda r, s: list(range(N)),
    "seedable": lambda r, s: SeedableRandomSampler(range(N), data_seed=4),
    "length-grouped": lambda r, s: hf.LengthGroupedSampler(6, lengths=LENGTHS),
    "distributed length-grouped": lambda r, s: hf.DistributedLengthGroupedSampler(6, None, s, r, lengths=LENGTHS),
    "looping": lambda r, s: hf.DistributedSamplerWithLoop(range(N), 2, num_replicas=s, rank=r),
    "shard": lambda r, s: hf.ShardSampler(range(N), 2, False, s, r),
}
BATCH_SAMPLERS = {
    "batch subclass": lambda r, s: BackwardsBatches(data.DistributedSampler(range(N), s, r), 2, True),
    "declared": lambda r, s: Declared(24, r, s),
    "token budget": lambda r, s: TokenBudget(N),
    "rebalanced": lambda r, s: hf.BatchRebalanceSampler(LENGTHS, 12, s, 2, rank=r),
    "accelerate": lambda r, s: BatchSamplerShard(BatchSampler(data.RandomSampler(range(N)), 2, False), s, r),
    "accelerate, split": lambda r, s: BatchSamplerShard(
        BatchSampler(data.SequentialSampler(range(N)), 6, True), s, r, True
    ),
    "accelerate, uneven": lambda r, s: BatchSamplerShard(
        BatchSampler(data.RandomSampler(range(N)), 2, False), s, r, even_batches=False
    ),
    "megatron": lambda r, s: NEWEST.MegatronPretrainingSampler(N, 0, 2, r, s),
    "megatron, begun": lambda r, s: NEWEST.MegatronPretrainingSampler(N, 5, 2, r, s, drop_last=False),
    "megatron random": lambda r, s: NEWEST.MegatronPretrainingRandomSampler(None, N, 0, 2, r, s, False),
    "megatron buckets": lambda r, s: NEWEST.MegatronPretrainingRandomSampler(None, N, 36, 2, r, s, True),
    "megatron validation": lambda r, s: NEWEST.MegatronFullValidationSampler(13, r, s),
    "megatron hybrid": lambda r, s: OLDER.HybridCPMegatronPretrainingSampler(40, 0, 2, 12, r, s),
    "megatron hybrid, tail": lambda r, s: OLDER.HybridCPMegatronPretrainingSampler(39, 0, 2, 12, r, s, False),
    "megatron copy": lambda r, s: renamed(NEWEST.MegatronPretrainingSampler)(N, 0, 2, r, s),
    "megatron random copy": lambda r, s: renamed(NEWEST.MegatronPretrainingRandomSampler)(None, N, 0, 2, r, s, True),
    "megatron subclass": lambda r, s: BackwardsMegatron(N, 0, 2, r, s),
    "bridge": lambda r, s: BRIDGE.MegatronPretrainingSampler(N, 0, 2, r, s),
    "bridge random": lambda r, s: BRIDGE.MegatronPretrainingRandomSampler(None, N, 0, 2, r, s, False),
    "bridge batches": lambda r, s: BRIDGE.MegatronPretrainingBatchSampler(64, 12, 2, 12, r, s, seed=1),
    "bridge batches, tail": lambda r, s: BRIDGE.MegatronPretrainingBatchSampler(37, 0, 2, 12, r, s, False, seed=1),
    "bridge batches, padded": lambda r, s: BRIDGE.MegatronPretrainingBatchSampler(
        37, 60, 2, 12, r, s, False, True, seed=1
    ),
}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("name", INDEX_SAMPLERS)
def test_index_samplers_keep_the_contract(name, drop_last):
    check_sampler(lambda rank, size: BatchSampler(INDEX_SAMPLERS[name](rank, size), 2, drop_last), (1, 3))


@pytest.mark.parametrize("name", BATCH_SAMPLERS)
def test_batch_samplers_keep_the_contract(name):
    check_sampler(BATCH_SAMPLERS[name])


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda r, s: TokenBudget(N, r, s), "sharded_over is 1, but the 2 ranks yield other batches"),
        (lambda r, s: type("Long", (Declared,), {"__len__": lambda _: 99})(8), r"len\(\) is 99"),
        (lambda r, s: type("Wide", (TokenBudget,), {"batch_size": 7})(N), "said to be 7, but is 3"),
    ],
)
def test_the_contract_check_finds_false_claims(make, problem):
    with pytest.raises(AssertionError, match=problem):
        check_sampler(make)


@pytest.mark.parametrize("name", ["megatron random", "megatron buckets", "bridge random", "bridge batches"])
def test_cyclic_samplers_follow_their_own_counter_through_the_epochs(name):
    own = BATCH_SAMPLERS[name](1, 3)
    loader = prepare(over(sampler := BATCH_SAMPLERS[name](1, 3)), topology=Topology.simulated(1, 3))
    assert loader.position == (start := own.consumed_samples)
    for _ in range(3):
        assert list(loader) == list(own)
        assert (loader.position, sampler.consumed_samples) == (own.consumed_samples, start)


@pytest.mark.parametrize(("rows", "size", "steps"), [(10, 3, 1), (1030, 4, 128)])
def test_megatrons_cyclic_sampler_gives_equal_step_counts(rows, size, steps):
    loaders = on_ranks(size, lambda r: over(NEWEST.MegatronPretrainingRandomSampler(None, rows, 0, 2, r, size, False)))
    assert [(len(loader), len(list(loader)), len(list(loader))) for loader in loaders] == [(steps,) * 3] * size


@pytest.mark.parametrize(
    ("rows", "buckets", "reason"), [(24, True, "depends on them"), (28, False, "samples was 28 and is now 24")]
)
def test_megatrons_cyclic_sampler_crosses_to_other_ranks_only_with_the_same_order(rows, buckets, reason):
    two, three = (
        on_ranks(
            size, lambda r, size=size: over(NEWEST.MegatronPretrainingRandomSampler(None, rows, 0, 2, r, size, buckets))
        )[0]
        for size in (2, 3)
    )
    take(two, 3)
    with pytest.raises(StateError, match=rf"{reason}.*samestep\.Loader"):
        three.load_state_dict(saved(two))


def test_samplers_that_yield_a_whole_steps_share_say_so():
    for name in ("megatron hybrid", "bridge batches"):
        assert batch_layout(BATCH_SAMPLERS[name](0, 2)) == BatchLayout(6, sharded_over=2)


def test_the_width_of_a_length_group_is_not_taken_for_a_batch_size():
    sampler = hf.LengthGroupedSampler(6, lengths=LENGTHS)
    assert batch_layout(plain(N, 2, sampler=sampler)) == BatchLayout(2)
    with pytest.raises(BatchSizeNotFoundError):
        batch_layout(sampler)


@pytest.mark.parametrize("options", [{}, {"split_batches": True}, {"use_seedable_sampler": True, "data_seed": 2}])
def test_a_loader_from_accelerate_keeps_its_batches(options):
    def make(rank):
        dataloader = plain(N, 4, shuffle=True, generator=generator())
        return prepare_data_loader(dataloader, num_processes=2, process_index=rank, **options)

    for rank, loader in enumerate(on_ranks(2, make)):
        own = make(rank)
        assert (loader.total_batch_size, len(loader)) == (own.total_batch_size, len(own))
        assert [list(loader), list(loader)] == [list(own), list(own)]


def test_a_dispatching_loader_from_accelerate_is_split_here():
    options = {"put_on_device": True, "dispatch_batches": True, "split_batches": True}
    loaders = on_ranks(2, lambda _: prepare_data_loader(plain(8, 4), **options))
    assert [list(loader) for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_what_accelerate_has_split_twice_or_cut_short_is_refused():
    twice = plain(N, 2, sampler=data.DistributedSampler(range(N), 2, 0))
    with pytest.raises(ConfigError, match="most rows would be lost"):
        prepare(prepare_data_loader(twice, num_processes=2, process_index=0))
    with pytest.raises(ConfigError, match="skip_first_batches"):
        prepare(skip_first_batches(plain(N, 2), 3))


def engine_loader(rank, sampler=None, batch_size=2):
    return DeepSpeedDataLoader(Rows(16), batch_size, False, rank, None, list, 0, sampler, 2, rank)


def test_deepspeeds_loader_keeps_its_first_epoch_and_then_reshuffles():
    for rank, loader in enumerate(on_ranks(2, engine_loader)):
        assert batch_layout(engine_loader(rank)) == loader.batch_layout() == BatchLayout(2, 2)
        assert list(loader) == list(engine_loader(rank)) != list(loader)


def test_deepspeeds_repeating_loader_repeats():
    loader = on_ranks(2, lambda rank: RepeatingLoader(engine_loader(rank)))[0]
    assert len([batch for batch, _ in zip(loader, range(9), strict=False)]) == 9
    assert loader.epoch == 2


def test_a_megatron_sampler_inside_deepspeeds_loader_is_a_batch_sampler():
    loaders = on_ranks(2, lambda rank: engine_loader(rank, NEWEST.MegatronPretrainingSampler(16, 0, 2, rank, 2)))
    assert flat(list(zip(*loaders, strict=True))) == list(range(16))
    with pytest.raises(ConfigError, match=r"size is 4.*batches of 2"):
        prepare(engine_loader(0, NEWEST.MegatronPretrainingSampler(16, 0, 2, 0, 2), batch_size=4))


def test_a_subclass_with_its_parents_name_keeps_its_own_order():
    namesake = type("BatchSampler", (BatchSampler,), {"__iter__": lambda _: iter([[2, 3], [0, 1]])})
    assert list(prepare(over(namesake(data.SequentialSampler(range(4)), 2, False)))) == [[2, 3], [0, 1]]


def test_a_rank_that_accelerate_leaves_without_a_row_repeats_one_of_the_sampler():
    def make(rank):
        inner = BatchSampler(data.SubsetRandomSampler(range(10, 15), generator()), 2, False)
        return BatchSamplerShard(inner, 2, rank, even_batches=False)

    first, second = map(list, on_ranks(2, lambda rank: over(make(rank))))
    assert (first, second[:-1]) == (list(make(0)), list(make(1)))
    assert second[-1] in [[row] for row in range(10, 15)]


def test_a_random_copy_of_megatrons_sampler_is_not_taken_for_a_sequential_one():
    copy = renamed(NEWEST.MegatronPretrainingRandomSampler)
    copy.get_start_end_idx = NEWEST.MegatronPretrainingSampler.get_start_end_idx
    loader, own = prepare(over(copy(None, 12, 0, 2, 0, 1, True))), copy(None, 12, 0, 2, 0, 1, True)
    assert [list(loader), list(loader)] == [list(own), list(own)]


def test_the_parts_of_a_loader_that_only_prefetches_can_be_prepared():
    class Prefetching(data.DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    assert list(prepare(LoaderParts.of(Prefetching(range(4), 2, collate_fn=list)))) == [[0, 1], [2, 3]]
