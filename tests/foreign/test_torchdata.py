import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler, RandomSampler, StatefulDistributedSampler

from samestep import ConfigError, prepare
from samestep.testing import check_sampler
from tests.foreign.helpers import flat, on_ranks, saved, take

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def shuffled(batch_size=2, kind=StatefulDataLoader):
    return kind(range(12), batch_size, shuffle=True, collate_fn=list, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda rank, size: RandomSampler(range(13), generator=torch.Generator().manual_seed(1)),
        lambda rank, size: StatefulDistributedSampler(range(13), size, rank),
    ],
)
def test_the_samplers_keep_the_contract(make):
    check_sampler(lambda rank, size: BatchSampler(make(rank, size), 2, False))


def test_the_order_is_the_samplers_in_every_epoch():
    loader, bare = prepare(shuffled()), shuffled()
    assert [list(loader) for _ in range(3)] == [list(bare.batch_sampler) for _ in range(3)]


def test_a_state_goes_on_with_another_rank_count():
    loader, resumed = prepare(shuffled()), on_ranks(2, lambda _: shuffled(1))
    take(loader, 8)
    for each in resumed:
        each.load_state_dict(saved(loader))
    assert flat(list(zip(*resumed, strict=True))) == flat(list(loader))


def test_what_samestep_would_leave_out_is_refused():
    loader, sampler = shuffled(), StatefulDistributedSampler(range(4), 1, 0)
    loader.load_state_dict(shuffled().state_dict())
    sampler.load_state_dict({"yielded": 2})
    for begun in (loader, StatefulDataLoader(range(4), sampler=sampler)):
        with pytest.raises(ConfigError, match="a state of its own"):
            prepare(begun)
    with pytest.raises(ConfigError, match="an __iter__ of its own"):
        prepare(shuffled(kind=type("Own", (StatefulDataLoader,), {"__iter__": lambda _: iter(())})))
