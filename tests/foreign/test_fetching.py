import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from samestep import DataError, Loader, prepare
from samestep.runtime.workers import script_context
from tests.foreign.helpers import Rows, flat, generator_states, megatron_samplers, on_ranks, over, plain, saved, take
from tests.support.ranks import run_threads

DRAWS = {
    "python": random.random,
    "python gauss": random.gauss,
    "numpy": np.random.random,
    "numpy gauss": np.random.standard_normal,
    "torch": lambda: torch.rand(()).item(),
}


class Augmented(Rows):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, self.epoch, *(draw() for draw in DRAWS.values())


def augmented(batch_size=2, **options):
    return DataLoader(Augmented(8), batch_size, collate_fn=list, **options)


def test_draws_are_new_each_epoch_and_equal_for_any_worker_count_and_after_a_resume():
    loader = prepare(augmented())
    first, state = take(loader, 1), saved(loader)
    rest = take(loader, 11)
    rows = [row for batch in first + rest for row in batch]
    assert [row[:2] for row in rows] == [(i, epoch) for epoch in range(3) for i in range(8)]
    assert len(set(flat([row[2:] for row in rows]))) == 24 * len(DRAWS)
    for options in ({}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}):
        with prepare(augmented(**options)) as resumed:
            resumed.load_state_dict(state)
            assert [len(epoch := list(resumed)), *epoch, *resumed, *resumed] == [3, *rest]


def test_draws_do_not_depend_on_the_rank_count():
    ranks = [list(loader) for loader in on_ranks(2, lambda _: augmented())]
    assert [batch for step in zip(*ranks, strict=True) for batch in step] == list(prepare(augmented()))


@pytest.mark.parametrize("workers", [0, 1])
def test_trainings_generators_are_never_touched(workers):
    loader = prepare(augmented(shuffle=True, num_workers=workers), repeat=True)
    iterator = iter(loader)
    for step in range(10):
        list(DRAWS.values())[step % len(DRAWS)]()
        before = generator_states()
        next(iterator)
        assert generator_states() == before
    loader.close()


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("through_prepare", [False, True])
def test_user_code_runs_once_however_late_it_first_draws(name, through_prepare):
    fetched, collated = [], []

    class Late(Rows):
        def __getitem__(self, index):
            fetched.append(index)
            return index, index == 3 and DRAWS[name]()

    def collate(rows):
        collated.append(rows[0][0])
        return rows[0][0] == 2 and DRAWS[name]()

    if through_prepare:
        list(prepare(DataLoader(Late(5), collate_fn=collate)))
    else:
        list(Loader(Late(5), 1, shuffle=False, collate_fn=collate))
    assert fetched == collated == [0, 1, 2, 3, 4]


def test_a_sampler_that_counts_ahead_under_prefetch_resumes_exactly():
    def make(workers):
        sampler = megatron_samplers().MegatronPretrainingRandomSampler(None, 20, 0, 2, 0, 1, True)
        return prepare(over(sampler, num_workers=workers))

    with make(2) as loader, make(0) as resumed:
        take(loader, 3)
        resumed.load_state_dict(saved(loader))
        assert loader.position == 6
        assert take(resumed, 12) == take(loader, 12)


def mark_data(worker_id):
    get_worker_info().dataset.count = 100 + worker_id


def count_of_the_worker(rows):
    return get_worker_info().dataset.count


def test_worker_init_fn_finds_its_data_set_and_workers_stop_at_close():
    others = set(multiprocessing.active_children())
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": mark_data}
    loader = prepare(DataLoader(Rows(4), collate_fn=count_of_the_worker, **options))
    assert list(loader) == [100, 101, 100, 101]
    take(loader, 1)
    assert len(set(multiprocessing.active_children()) - others) == 2
    loader.close()
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("method", [None, multiprocessing.get_all_start_methods()[0], "spawn"])
def test_workers_fork_unless_the_script_has_chosen_another_start_method(monkeypatch, method):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    assert script_context().get_start_method() == ("spawn" if method == "spawn" else "fork")


def test_workers_stop_with_the_pass():
    others = set(multiprocessing.active_children())
    loader = prepare(plain(4, 2, num_workers=1))
    assert list(loader) == [[0, 1], [2, 3]]
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_stop_when_the_loader_is_dropped(persistent):
    others = set(multiprocessing.active_children())
    assert take(prepare(plain(40, 2, num_workers=1, persistent_workers=persistent)), 1) == [[0, 1]]
    assert set(multiprocessing.active_children()) <= others


def test_pin_memory_reaches_torch_without_workers(monkeypatch):
    class Pinnable:
        def __init__(self, rows):
            self.rows = rows

        def pin_memory(self):
            return "pinned", self.rows

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    loader = prepare(DataLoader(range(4), 2, collate_fn=Pinnable, pin_memory=True))
    assert list(loader) == [("pinned", [0, 1]), ("pinned", [2, 3])]


def test_a_data_set_that_fetches_whole_batches_is_asked_for_them():
    class Batched(Rows):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert [batch.tolist() for batch in prepare(DataLoader(Batched(4), 2))] == [[0, -1], [-2, -3]]


def test_a_file_that_is_opened_at_the_first_row_is_opened_by_each_worker():
    class Lazy(Rows):
        opened_by = None

        def __getitem__(self, index):
            self.opened_by = self.opened_by or os.getpid()
            return self.opened_by == os.getpid()

    def rank_main(topology):
        return list(prepare(DataLoader(Lazy(2), num_workers=1, collate_fn=list), topology=topology))

    assert run_threads(2, rank_main) == [[[True]]] * 2


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: os._exit(0), "has died"), (lambda: time.sleep(3), "read nothing for 2 s")]
)
def test_a_dead_or_stuck_worker_is_a_data_error_and_its_batch_comes_again(tmp_path, persistent, fault, message):
    def collate(rows):
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            fault()
        return rows

    dataloader = DataLoader(range(4), 2, collate_fn=collate, num_workers=1, persistent_workers=persistent)
    with prepare(dataloader, timeout=2) as loader:
        with pytest.raises(DataError, match=message):
            list(loader)
        assert list(loader) == [[0, 1], [2, 3]]
