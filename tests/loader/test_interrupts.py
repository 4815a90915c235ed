"""Signals, threads and copies: ways of using a loader that a plain loop does not show."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch

from samestep import DataError, Loader, Pack, SamestepError, StateError, mix
from tests.support.data import Files, NoisyRows, document, samples_of
from tests.support.epochs import across_epochs
from tests.support.interrupts import count_harmless_interrupts, count_sound_saves

ROWS = [document(n) for n in range(37)]


def packed_mix():
    data = mix({"a": (Files([20, 9, 14]), {0: 2, 30: 1}), "b": (ROWS, 1)})
    return Loader(data, 2, grad_accum_steps=2, repeat=True, pack=Pack(7), shuffle_buffer=12, skip=[(5, 9)])


def take_ids(rows):
    return {"id": torch.tensor([row.pop("id") for row in rows])}


LOADERS = {
    "packed mix": packed_mix,
    "stream": lambda: Loader(Files([20, 9, 14]), 3, shuffle_buffer=8, drop_last=False),
    "collate_fn that changes rows": lambda: Loader(
        Files([20, 9], change=dict), 3, shuffle_buffer=8, collate_fn=take_ids
    ),
    "indexed": lambda: Loader(ROWS, 2, grad_accum_steps=3),
}


def endless(loader):
    return ((loader.epoch, loader.position, samples_of(batch)) for batch in across_epochs(loader))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", LOADERS)
def test_a_loop_that_goes_on_after_an_interrupt_gets_the_same_batches(name):
    assert count_harmless_interrupts(LOADERS[name], endless, length=30, runs=20, calls=1500) > 5


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_saved_in_a_signal_handler_goes_on_with_the_batch_that_was_being_made(name):
    assert count_sound_saves(LOADERS[name], endless, length=30, runs=40, calls=6000) > 10


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("name", LOADERS)
def test_a_copy_of_a_running_loader_goes_on_by_itself(name, duplicate):
    expected = list(islice(endless(LOADERS[name]()), 30))
    loader = LOADERS[name]()
    running, twins = endless(loader), []
    for each in expected[:20]:
        twins.append(duplicate(loader))
        assert next(running) == each
    del loader, running
    for done, twin in enumerate(twins):
        assert list(islice(endless(twin), 10)) == expected[done : done + 10]


def in_background(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader(NoisyRows(), 2),
        lambda: Loader(ROWS, 2, collate_fn=list),
        lambda: Loader(Trip(), 2),
        lambda: Loader(Files([9]), 2, collate_fn=list),
    ],
)
def test_a_background_thread_is_refused_where_it_would_change_the_draws_of_training(make):
    loader = make()
    with pytest.raises(SamestepError, match=r"background thread.*num_workers"):
        in_background(lambda: next(iter(loader)))
    assert loader.position == 0
    assert in_background(lambda: len(list(make()))) == len(list(loader))


class Trip:
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader(ROWS, 2),
        lambda: Loader(NoisyRows(), 2, num_workers=1),
        lambda: Loader(Files([9]), 2, num_workers=1, collate_fn=lambda rows: {"id": torch.tensor([rows[0]["id"]])}),
    ],
)
def test_a_background_thread_may_iterate_where_no_user_code_runs_in_this_process(make):
    loader = make()
    assert in_background(lambda: [samples_of(batch) for batch in loader]) == [samples_of(batch) for batch in make()]


def test_a_weight_changed_at_a_resume_names_each_share_and_a_schedule_needs_no_revision():
    def build(weight):
        return Loader(mix({"code": (ROWS, 1), "web": (Files([20]), weight)}), 2, repeat=True)

    loader = build(3)
    list(islice(loader, 4))
    with pytest.raises(StateError, match=r"'web' had 75% and now has 0%.*revise_at=8"):
        build(0).load_state_dict(loader.state_dict())
    resumed = build({0: 3, 8: 0})
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert (resumed.stats()["code/samples"], resumed.stats()["web/samples"]) == (4, 6)


def test_indexed_data_that_stalls_is_an_error_at_the_timeout_and_loses_no_row():
    stalls = [5]

    class Stalling(list):
        def __getitem__(self, index):
            if loader.position and index in stalls:
                stalls.clear()
                threading.Event().wait()
            return index

    loader = Loader(Stalling(range(8)), 2, shuffle=False, timeout=0.5)
    with pytest.raises(DataError, match=r"read nothing for 0.5 s, near the rows \[4, 5\]"):
        list(loader)
    assert [batch.tolist() for batch in loader] == [[4, 5], [6, 7]]
