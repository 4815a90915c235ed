"""A slow read is waited for; a stalled or dead one is an error."""

import gzip
import json
import os
import signal
import socket
import threading
import time
from itertools import islice

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from samestep import DataError, Loader, Topology, prepare
from samestep.config.source import SourceConfig
from samestep.runtime import progress
from samestep_adapters.datasets.storage import compressed
from tests.support.data import KINDS, Files, Job, Rows, in_order, samples_of
from tests.support.ranks import run_processes


def test_a_stalled_read_without_workers_is_an_error_and_the_loop_can_go_on():
    ours, silent = socket.socketpair()
    stalls, threads = [ours], set()

    def change(row):
        threads.add(threading.current_thread())
        try:
            return stalls.pop().recv(1) if row["id"] == 13 and stalls else row
        except Exception:
            return row

    options, trained = {"shuffle_buffer": 6, "repeat": True}, []
    handler = signal.getsignal(signal.SIGURG)
    with ours, silent, Loader(Files([20, 20], change=change), 1, timeout=0.5, **options) as loader:
        with pytest.raises(DataError, match=r"read nothing for 0.5 s, near row 1[12] of file-0"):
            for batch in loader:
                trained += samples_of(batch)
        trained += [int(batch["id"]) for batch in islice(loader, 40 - len(trained))]
    assert trained == Job().run(Files([20, 20]), 40, **options)[0]
    assert (threads, signal.getsignal(signal.SIGURG)) == ({threading.main_thread()}, handler)


def test_slow_reading_and_slow_training_are_no_stall():
    data = Files([24], keep=lambda row: time.sleep(0.05) or row["id"] > 21)
    assert len([time.sleep(0.6) for _ in Loader(data, 1, timeout=0.5, shuffle_buffer=1)]) == 2


def slowed_gzip(patch, seconds):
    chunks = compressed.DECOMPRESSORS["gzip"]
    patch.setitem(compressed.DECOMPRESSORS, "gzip", lambda file: (time.sleep(seconds) or each for each in chunks(file)))


def resume_slowly(source, state):
    """Two pairs of ranks resume at the same time, one without workers and one with."""
    num_workers, groups = dist.get_rank() // 2, [dist.new_group([0, 1]), dist.new_group([2, 3])]
    topology = Topology.of(groups[num_workers])
    with Loader(source, 1, shuffle_buffer=8, timeout=2, num_workers=num_workers, topology=topology) as loader:
        dist.barrier()
        loader.load_state_dict(state)
        with pytest.MonkeyPatch.context() as patch:
            slowed_gzip(patch, 0.06)
            return [samples_of(batch) for batch in islice(loader, 2)]


@pytest.fixture
def late_in_gzip(tmp_path):
    """A source of 60 chunks, a state near its end, and the samples that follow."""
    lines = (json.dumps({"id": number, "text": "a" * 20_000}) + "\n" for number in range(200))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    source = SourceConfig(path="json", data_files=str(tmp_path / "a.jsonl.gz"))
    _, state = Job().run(source, 190, shuffle_buffer=8)
    return source, state, Job().run(source, 194, shuffle_buffer=8)[0][190:]


def test_the_other_ranks_wait_through_a_catch_up_that_outlasts_the_timeout(late_in_gzip):
    source, state, expected = late_in_gzip
    ranks = run_processes(4, resume_slowly, source, state)
    assert in_order(ranks[:2]) == in_order(ranks[2:]) == expected


def test_a_long_catch_up_shows_a_bar(late_in_gzip, monkeypatch, capsys):
    source, state, _ = late_in_gzip
    _, replayed = Job().run(Files([50], marks=False), 40, shuffle_buffer=4)
    monkeypatch.setattr(progress, "_BAR_AFTER_SECONDS", 0)
    Job().run(source, 1, state, shuffle_buffer=8)
    assert "MB" in capsys.readouterr().err.partition("catching up: 100%")[2]
    Job().run(Files([50], marks=False), 1, replayed, shuffle_buffer=4)
    assert "catching up: 100%" in capsys.readouterr().err


def loader_of(kind, change=lambda row: row, **options):
    options |= {"num_workers": 2, "collate_fn": lambda rows: torch.tensor([[row["id"]] * 999 for row in rows])}
    if kind in KINDS:
        return Loader(KINDS[kind](change), 2, shuffle_buffer=6, **options)
    return prepare(DataLoader(Rows(change), 2, persistent_workers=kind == "persistent", **options))


@pytest.mark.parametrize("kind", ["indexed", "stream", "prepared"])
def test_workers_work_under_another_default_device(kind):
    def change(row):
        return {"id": int(torch.tensor(row["id"]))}

    torch.set_default_device("meta")
    try:
        shapes = [batch.shape for batch in loader_of(kind, change)]
        assert torch.empty(0).is_meta
    finally:
        torch.set_default_device(None)
    assert shapes == [(2, 999)] * 20


@pytest.mark.parametrize(("kind", "after"), [("indexed", 1), ("stream", 1), ("prepared", 1), ("persistent", 20)])
def test_a_worker_killed_during_a_training_step_is_an_error_of_the_loader(kind, after):
    others, loader = set(psutil.Process().children()), loader_of(kind)
    batches = (batch for _ in range(2) for batch in loader)
    assert len(list(islice(batches, after))) == after
    for worker in set(psutil.Process().children()) - others:
        os.kill(worker.pid, signal.SIGKILL)
    time.sleep(0.3)  # torch would raise here.
    with pytest.raises(DataError, match="worker has died"):
        list(batches)
