"""What the other ranks see when one rank fails, dies, or goes its own way. All ranks are real processes."""

import os
import signal
import threading
import time
from itertools import islice

import pytest
import torch
import torch.distributed as dist

from samestep import DataError, Loader, Pack, Topology, TopologyError
from samestep.runtime import lookout
from tests.support.data import Files, document, samples_of
from tests.support.faults import Holed, picky, train
from tests.support.ranks import run_processes

ROWS = [document(n) for n in range(48)]


def fail_on_one_rank():
    lookout.PATIENCE_SECONDS = 2.0
    loaders = {
        "row": lambda: Loader(Holed(15), 2, shuffle=False),
        "first batch": lambda: Loader(Holed(3), 2, shuffle=False),
        "slow row": lambda: Loader(Holed(15, seconds=3), 2, shuffle=False),
        "worker": lambda: Loader(Holed(15), 2, shuffle=False, num_workers=1),
        "collate_fn": lambda: Loader(ROWS, 2, shuffle=False, grad_accum_steps=4, collate_fn=picky),
        "stream's collate_fn": lambda: Loader(Files([48]), 2, shuffle=False, collate_fn=picky),
    }
    return {name: train(make()) for name, make in loaders.items()}


def test_an_error_on_one_rank_is_raised_on_all_before_they_train_on_that_batch():
    ranks = run_processes(3, fail_on_one_rank, timeout=60)
    for name, (_, state) in ranks[0].items():
        assert all("no such picture" in rank[name][0] for rank in ranks), name
        assert "Rank 1" in ranks[0][name][0]
        assert all(rank[name][1] == state for rank in ranks), name
        assert state["position"] == (0 if name == "first batch" else 12), name


def go_alone_and_come_back():
    lookout.PATIENCE_SECONDS = 1.0
    loader, alone = Loader(Holed(39), 2, shuffle=False), None
    if dist.get_rank() == 0:
        start = loader.state_dict()
        alone = [samples_of(batch) for batch in islice(loader, 3)]
        loader.load_state_dict(start)
    dist.barrier()
    return alone, train(loader)[0]


def test_one_rank_may_look_at_indexed_data_alone_and_errors_are_shared_again_afterwards():
    (alone, first), (_, second) = run_processes(2, go_alone_and_come_back, timeout=60)
    assert alone == [[0, 1], [4, 5], [8, 9]]
    assert "no such picture" in first
    assert "no such picture" in second


def with_lock(row):
    return row | {"lock": threading.Lock() if row["id"] == 5 or row["id"] == 6 else None}


def send_what_cannot_be_pickled():
    with pytest.raises(DataError, match="must be picklable"):
        list(Loader(Files([12], change=with_lock), 1, shuffle=False, collate_fn=list))
    loader = Loader(ROWS, 1)
    with pytest.raises(DataError, match="must be picklable"):
        loader.gather([threading.Lock() if dist.get_rank() else None])
    return loader.gather([dist.get_rank()])


def test_what_cannot_be_pickled_is_an_error_on_all_ranks():
    assert run_processes(2, send_what_cannot_be_pickled, timeout=60) == [[0, 1]] * 2


def lose_a_rank(folder, options):
    loader = Loader(Files([900] * 4), 1, shuffle_buffer=16, repeat=True, **options)
    with pytest.raises(TopologyError, match="lost the other ranks"):
        for number, _ in enumerate(loader):
            if number == 9 and dist.get_rank() == 2:
                os._exit(0)
    (folder / str(dist.get_rank())).touch()
    while len(list(folder.iterdir())) < 3:  # No survivor ends, and so wakes the others, before all have raised.
        time.sleep(0.05)
    os._exit(0)


@pytest.mark.parametrize("options", [{}, {"pack": Pack(4)}], ids=["rows", "packed"])
def test_all_survivors_of_a_dead_rank_raise(tmp_path, options):
    with pytest.raises(FileNotFoundError, match="result"):
        run_processes(4, lose_a_rank, tmp_path, options, timeout=60)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "3"]


def interrupt_one_rank_while_it_collates():
    lookout.PATIENCE_SECONDS = 1.0
    interrupts = [7] * dist.get_rank()

    def collate(rows):
        if interrupts and loader.position == 2 * interrupts[0]:
            interrupts.pop()
            signal.raise_signal(signal.SIGINT)
        return rows[0]["id"]

    loader, got = Loader(Files([20, 10]), 1, shuffle_buffer=24, collate_fn=collate), []
    try:
        got.extend(islice(loader, 7 + dist.get_rank()))
    except KeyboardInterrupt:
        assert dist.get_rank() == 1
    return got + list(loader)


def test_ranks_that_were_interrupted_at_different_instants_go_on_together():
    first, second = run_processes(2, interrupt_one_rank_while_it_collates, timeout=60)
    expected = [int(batch["id"]) for batch in Loader(Files([20, 10]), 1, shuffle_buffer=24)]
    assert (first, second) == (expected[::2], expected[1::2])


def use_another_default_device():
    torch.set_default_device("meta")
    loaders = [Loader(ROWS, 2), Loader(Files([20, 9]), 2), Loader(Files([20, 9], arrow=True), 2, pack=Pack(4))]
    results = [[samples_of(batch) for batch in loader] for loader in loaders]
    torch.set_default_device("cpu")
    return results, [[samples_of(batch) for batch in loader] for loader in loaders if not loader.seek(0)]


def test_the_default_device_makes_no_difference():
    for on_meta, on_cpu in run_processes(2, use_another_default_device):
        assert on_meta == on_cpu


def build_before_the_process_group():
    rank = dist.get_rank()
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    dist.barrier()  # The other rank may still be connecting.
    dist.destroy_process_group()
    del os.environ["WORLD_SIZE"]
    early, hooked, alone = Loader(ROWS, 2), Loader(ROWS, 2), Loader(ROWS, 2, topology=Topology.simulated(0, 1))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    with pytest.raises(TopologyError, match=r"built without a process group.* 2 ranks"):
        next(iter(early))
    hooked.configure(topology=Topology.of())
    return len(list(hooked)), len(list(alone))


def test_a_loader_built_before_the_process_group_is_refused_until_it_is_told_the_ranks():
    assert run_processes(2, build_before_the_process_group) == [(12, 24)] * 2


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_with_no_process_group_are_refused(monkeypatch, name):
    monkeypatch.setenv(name, "4")
    with pytest.raises(TopologyError, match=f"{name} says that the job has 4 ranks"):
        next(iter(Loader(ROWS, 2)))
    assert len(list(Loader(ROWS, 2, topology=Topology.simulated(0, 1)))) == 24


def stall(row):
    if row["id"] == 33:
        threading.Event().wait()
    return row


def stall_on_one_rank():
    dist.barrier()
    with pytest.raises(DataError, match=r"read nothing for 3 s.*file-1"):
        list(Loader(Files([30, 30], change=stall), 2, shuffle_buffer=4, timeout=3))


def test_a_stall_on_one_rank_is_named_on_all():
    run_processes(2, stall_on_one_rank, timeout=60)


def come_late_with_a_bad_row():
    lookout.PATIENCE_SECONDS = 1.0
    dist.barrier()

    def saving_on_rank_0(loader):
        for batch in loader:
            yield batch
            time.sleep(2 * (dist.get_rank() == 0))

    with pytest.raises(DataError, match="no such picture"):
        for _ in saving_on_rank_0(Loader(Holed(4), 2, shuffle=False)):
            dist.all_reduce(torch.ones(1))


def test_a_rank_that_is_late_within_a_loop_still_shares_its_error():
    run_processes(2, come_late_with_a_bad_row, timeout=60)


def leave_at_different_batches():
    lookout.PATIENCE_SECONDS = 1.0
    counts = [len(list(islice(Loader(ROWS, 2), 3 + 4 * dist.get_rank())))]
    dist.barrier()
    for _ in range(3):
        if dist.get_rank() == 0:
            counts.append(len(list(Loader(ROWS[:8], 2))))
            lookout.PATIENCE_SECONDS = 1000.0  # A second wait would time the test out.
        dist.barrier()
    return counts


def test_no_rank_waits_for_one_that_has_left_the_loop_nor_twice_for_those_that_never_come():
    assert run_processes(2, leave_at_different_batches, timeout=60) == [[3, 2, 2, 2], [7]]
