"""The guarantees again, in real processes over gloo."""

import importlib
import time
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

import samestep
from samestep import Loader, Pack, SamestepError, Topology, mix
from tests.support.data import (
    Files,
    Job,
    NoisyRows,
    document,
    in_order,
    noisy,
    open_parquet,
    parquet_stream,
    samples_of,
)
from tests.support.epochs import across_epochs
from tests.support.ranks import run_processes


def cases(folder):
    stream, small = open_parquet(folder), {"lanes": 4, "shuffle_buffer": 20}
    rows = [document(n) for n in range(50)]
    return {
        "indexed": (rows, {}),
        "indexed, random": (NoisyRows(), {}),
        "arrow": (stream, small),
        "large buffers": (Files([300, 200], arrow=True, change=lambda row: row | {"pad": [0] * 2000}), {}),
        "filter": (stream.filter(lambda row: not 100 <= row["id"] < 160), small),
        "random map": (stream.map(noisy), small),
        "one unit": (Files([50], marks=False), small),
        "packed mix": (mix({"a": (stream, 2), "b": (rows, 1)}), small | {"pack": Pack(16), "repeat": True}),
    }


def train(folder, job, batches, states):
    results = {}
    for name, (data, options) in cases(folder).items():
        with job.loader(data, **options) as loader:
            if states:
                loader.load_state_dict(states[name])
            endless = across_epochs(loader)
            results[name] = [samples_of(batch) for batch in islice(endless, batches)], loader.state_dict()
    return results


def test_two_ranks_resumed_on_three_train_as_one_unbroken_rank(tmp_path):
    parquet_stream(tmp_path, [100, 60, 0, 3])
    first = run_processes(2, train, tmp_path, Job(2, 3, 2, 0), 34, None)
    rest = run_processes(
        3, train, tmp_path, Job(3, 2, 1, 2), 30, {name: state for name, (_, state) in first[1].items()}
    )
    for name, (data, options) in cases(tmp_path).items():
        trained = in_order([rank[name][0] for rank in first]) + in_order([rank[name][0] for rank in rest])
        assert trained == Job().run(data, len(trained), **options)[0], name
        assert rest[0][name][1] == rest[1][name][1] == rest[2][name][1], name


def evaluate():
    results = []
    for data in ([document(n) for n in range(22)], Files([15, 7])):
        loader = Loader(data, 8, shuffle=False, drop_last=False, lanes=1)
        results.append(torch.cat([loader.gather(batch["id"]) for batch in loader]).tolist())
    return results


def test_22_rows_on_three_ranks_give_22_results():
    assert run_processes(3, evaluate) == [[list(range(22))] * 2] * 3


def tensor_parallel():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    topology = Topology.of(groups[dist.get_rank() % 2])
    return [samples_of(batch) for batch in Loader(Files([9, 7]), 2, topology=topology)]


def test_tensor_parallel_peers_get_equal_rows():
    ranks = run_processes(4, tensor_parallel)
    assert (ranks[0], ranks[2]) == (ranks[1], ranks[3])
    assert sorted(in_order(ranks[::2])) == list(range(16))


def failure(make_loader):
    with pytest.raises(SamestepError) as caught:
        list(make_loader())
    return str(caught.value)


class ByRank:
    def __iter__(self):
        return iter(range(dist.get_rank(), 40, 2))


def broken(row):
    if row["id"] == 33:
        raise KeyError("no such label")
    return row


def disagree(folder):
    rank, stream = dist.get_rank(), open_parquet(folder)
    return [
        failure(lambda: Loader(ByRank(), 2)),
        failure(lambda: Loader(stream.shard(2, rank), 2)),
        failure(lambda: Loader(stream.filter(lambda row: row["id"] % 2 == rank), 2)),
        failure(lambda: Loader(split_dataset_by_node(stream, rank, 2), 2)),
        failure(lambda: Loader(stream, 2, seed=rank)),
        failure(lambda: Loader(Files([30, 30], change=broken), 2, shuffle_buffer=4)),
    ]


def test_ranks_that_disagree_or_fail_all_get_the_same_error(tmp_path):
    parquet_stream(tmp_path, [20, 20])
    first, second = run_processes(2, disagree, tmp_path)
    assert all("already_sharded" in message for message in first[:4] + second[:4])
    assert "differ in seed: rank 0 has 0 and rank 1 has 1" in first[4]
    assert "file-1 at or after row 2" in first[5]
    assert 'raise KeyError("no such label")' in first[5]
    assert first[4:] == second[4:]


def slow(row):
    time.sleep(0.1)
    return row


def wait_for_each_other():
    """Two pairs of ranks wait at the same time, one without workers and one with."""
    num_workers, groups = dist.get_rank() // 2, [dist.new_group([0, 1]), dist.new_group([2, 3])]
    topology = Topology.of(groups[num_workers])
    dist.barrier()
    options = {"timeout": 3, "num_workers": num_workers, "shuffle_buffer": 2, "shuffle": False, "topology": topology}
    state = Job(1, 2).run(Files([48], marks=False), 23, shuffle_buffer=2, shuffle=False)[1]
    replaying = Loader(Files([48], marks=False, change=slow), 1, **options)
    replaying.load_state_dict(state)
    batches = [samples_of(batch) for batch in replaying]
    deserted = Loader(Files([48]), 1, **options)
    next(running := iter(deserted))
    message = failure(lambda: running) if topology.rank == 0 else None
    dist.barrier()
    return batches, message


def test_a_long_replay_is_waited_for_and_a_stuck_rank_is_not():
    batches, messages = zip(*run_processes(4, wait_for_each_other), strict=True)
    assert batches == ([[46]], [[47]]) * 2
    assert all("timeout of 3 s. Every rank must iterate" in message for message in messages[::2])


def restarted():
    """Rank 0 comes late to a store that holds the addresses of a finished job, as after a restart under torchrun."""
    first = [samples_of(batch) for batch in Loader(Files([9, 7]), 2)]
    importlib.reload(samestep.runtime.exchange)
    samestep.runtime.topology.GlooExchange = samestep.runtime.exchange.GlooExchange
    time.sleep(0.5 * (dist.get_rank() == 0))
    return first, [samples_of(batch) for batch in Loader(Files([9, 7]), 2, timeout=20)]


def test_ranks_find_each_other_in_a_store_that_has_outlived_a_job():
    first, second = zip(*run_processes(2, restarted), strict=True)
    assert first == second
