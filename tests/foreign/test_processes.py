import torch.distributed as dist
from torch.utils.data import DataLoader

from samestep import Topology, TopologyError, prepare
from tests.foreign.helpers import TokenBudget, flat, over, plain, saved, take
from tests.foreign.test_streams import Numbers, Stateful
from tests.support.ranks import run_processes


def with_tensor_parallel_peers():
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    topology = Topology.of(groups[dist.get_rank() % 2])
    rank = topology.rank
    makers = {
        "shuffled": lambda: prepare(plain(16, 2, shuffle=True, num_workers=1), topology=topology),
        "stream": lambda: prepare(DataLoader(Numbers(range(16)), 2, collate_fn=list), topology=topology),
        "own split": lambda: prepare(over(TokenBudget(40, rank, 2)), already_sharded=True, topology=topology),
        "own stream": lambda: prepare(
            DataLoader(Stateful(range(50 * rank, 100 + 10 * rank)), 5, collate_fn=list),
            already_sharded=True,
            topology=topology,
        ),
    }
    results = {}
    for name, make in makers.items():
        with make() as loader, make() as resumed:
            epoch = list(loader)
            take(loader, 1)
            resumed.load_state_dict(state := saved(loader))
            assert list(resumed) == list(loader)
            results[name] = epoch, state
    try:
        list(prepare(over(TokenBudget(40, rank, 2)), topology=topology))
    except TopologyError as error:
        results["error"] = str(error)
    return results


def test_four_processes_with_tensor_parallelism_split_two_ways():
    first, first_peer, second, second_peer = run_processes(4, with_tensor_parallel_peers)
    assert (first, second) == (first_peer, second_peer)
    for name in ("shuffled", "stream"):
        assert sorted(flat(first[name][0] + second[name][0])) == list(range(16))
    for name in ("shuffled", "stream", "own split", "own stream"):
        assert (len(first[name][0]), first[name][1]) == (len(second[name][0]), second[name][1])
    assert len(first["own stream"][0]) == 20
    assert "already_sharded=True" in first["error"] == second["error"]
