"""What a job on a cluster needs of the loader's own connections. All ranks are real processes."""

import os
import resource
import time
from datetime import timedelta
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from samestep import DataError, Loader, Topology, TopologyError, prepare
from samestep.runtime import exchange, meeting
from samestep.runtime.waiting import all_ranks_waiting
from tests.support.data import Files, Rows, samples_of
from tests.support.faults import Holed
from tests.support.ranks import run_processes


def evaluate(data):
    with Loader(data, 4, shuffle=False, drop_last=False, lanes=1) as loader:
        return [number for batch in loader for number in loader.gather(batch["id"]).tolist()]


def count_connections():
    with mock.patch.object(meeting, "ProcessGroupGloo", wraps=meeting.ProcessGroupGloo) as connect:
        training, counts = Loader(Rows(), 2), []
        for _ in range(3):
            assert len(list(training)) >= 6
            assert (evaluate(Rows()), evaluate(Files([9, 4]))) == (list(range(40)), list(range(13)))
            counts.append(connect.call_count)
        if dist.get_rank() == 1:
            exchange._spares.clear()
        assert evaluate(Rows()) == list(range(40))
        with pytest.raises(DataError, match="no such picture"):
            list(Loader(Holed(15), 2, shuffle=False))
        assert evaluate(Rows()) == list(range(40))
    return counts


def count_connections_as_in_a_framework():
    """It validates before it leaves the training loop, and stops at the last batch. Rank 1 asks for one more."""
    counts = count_connections()
    with mock.patch.object(meeting, "ProcessGroupGloo", wraps=meeting.ProcessGroupGloo) as connect:
        training = Loader(Rows(), 2)
        for _ in range(3):
            for _ in islice(training, len(training) + (dist.get_rank() == 1)):
                if training.ends_epoch:
                    assert evaluate(Rows()) == list(range(40))
            counts.append(connect.call_count)
    return counts


def test_epochs_and_evaluations_reuse_their_connections():
    assert run_processes(3, count_connections_as_in_a_framework, timeout=60) == [[2, 2, 2, 1, 1, 1]] * 3


def connect_through_a_wrong_interface():
    for data in (Rows(), Files([9, 4])):
        with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "lo" if dist.get_rank() else "absent0"}):
            with pytest.raises(TopologyError, match=r"Set GLOO_SOCKET_IFNAME.* rank 0 on .*absent0"):
                next(iter(Loader(data, 2)))
            dist.barrier()


def test_a_failure_to_connect_is_named_on_all_ranks_at_the_first_batch():
    run_processes(3, connect_through_a_wrong_interface, timeout=60)


def connect_with_few_descriptors():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 2, hard))
    assert Topology.of().connect(20).all_gather(dist.get_rank()) == [0, 1, 2]
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 2, in_use + 2))
    with pytest.raises(TopologyError, match=r"hard limit is .*ulimit -Hn"):
        Topology.of().connect(20).all_gather(None)


def test_the_soft_limit_on_descriptors_is_raised_and_the_hard_one_is_named():
    run_processes(3, connect_with_few_descriptors, timeout=60)


def gather_odd_values():
    rank, loader = dist.get_rank(), Loader(range(8), 2)
    values = {
        "logits": torch.full((1 + rank, 3), rank + 0.5, dtype=torch.bfloat16, requires_grad=True),
        "more": (torch.tensor([[True, False], [False, False]]).T[: 2 * rank], [f"rank {rank}"], None),
    }
    with mock.patch.object(exchange, "dumps", wraps=exchange.dumps) as pickled:
        gathered = loader.gather(values)
    assert "tensor" not in str(pickled.call_args_list)
    unlike = loader.gather(torch.ones(1, dtype=torch.float32 if rank else torch.float64))
    return gathered["logits"].tolist(), gathered["more"][0].tolist(), gathered["more"][1:], unlike.tolist()


def test_tensors_are_gathered_without_pickling():
    expected = [[0.5] * 3, [1.5] * 3, [1.5] * 3], [[True, False], [False, False]], (["rank 0", "rank 1"], None), [1, 1]
    assert run_processes(2, gather_odd_values, timeout=60) == [expected] * 2


def wait_under_a_short_timeout():
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=600))
    assert (Loader(Rows(), 2)._settings.timeout, Loader(Rows(), 2, timeout=900)._settings.timeout) == (540, 900)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    with all_ranks_waiting():
        time.sleep(2.5 * dist.get_rank())
    dist.all_reduce(torch.ones(1))
    with pytest.raises(ZeroDivisionError if dist.get_rank() else TopologyError), all_ranks_waiting():
        1 / (1 - dist.get_rank())
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))


def test_the_process_groups_timeout_comes_after_the_loaders_and_spares_a_long_resume():
    run_processes(2, wait_under_a_short_timeout, timeout=60)


@pytest.mark.parametrize("kind", ["indexed", "stream", "prepared"])
def test_catching_up_reads_now_and_changes_nothing(kind):
    def make():
        def note(row):
            return read.append(row["id"]) or {"id": row["id"]}

        if kind == "prepared":
            return prepare(DataLoader(Rows(note), 2, shuffle=True))
        return Loader(Rows(note) if kind == "indexed" else Files([20, 20], change=note), 2, shuffle_buffer=6)

    read, unbroken = [], make()
    list(islice(unbroken, 3))
    state, expected = unbroken.state_dict(), list(map(samples_of, unbroken))
    for interrupted in (False, True):
        loader = make()
        loader.load_state_dict(state)
        loader.catch_up()
        assert loader.state_dict() == state
        if interrupted:
            loader.close()
        read.clear()
        batches = iter(loader)
        first = next(batches)
        assert bool(read) == interrupted
        assert list(map(samples_of, [first, *batches])) == expected
