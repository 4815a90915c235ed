"""Signals, errors on one rank, stalls and copies of a prepared loader."""

import copy
import pickle
import threading
from contextlib import suppress

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from samestep import ConfigError, DataError, Loader, SamestepError, prepare
from tests.foreign import ways
from tests.foreign.helpers import TokenBudget, generator_states, over, plain, take
from tests.foreign.test_resume import Restless, seeded
from tests.support.epochs import across_epochs
from tests.support.faults import Holed, at_call, interrupt, picky, train
from tests.support.interrupts import count_harmless_interrupts, count_sound_saves
from tests.support.ranks import run_processes, run_threads

STREAMS = {
    "stream": lambda: prepare(DataLoader(ways.Rewinding(range(13)), 2, collate_fn=list)),
    "stream of batches": lambda: prepare(DataLoader(ways.WithSetEpoch([n, n] for n in range(7)), None)),
}
LOADERS = STREAMS | {
    "shuffled": lambda: prepare(plain(13, 2, shuffle=True, drop_last=True), grad_accum_steps=4),
    "own generator": lambda: prepare(seeded(), grad_accum_steps=2),
    "unknown sampler": lambda: prepare(over(Restless())),
    "own stream": lambda: prepare(DataLoader(ways.WithState(range(13)), 2, collate_fn=list), already_sharded=True),
}


def endless(loader):
    return ((loader.epoch, loader.position, batch) for batch in across_epochs(loader))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", LOADERS)
def test_a_loop_that_goes_on_after_an_interrupt_gets_the_same_batches(name):
    # After each interrupt a stream reads its round again, which must often fit between two interrupts.
    calls = 5000 if name == "stream of batches" else 2500
    assert count_harmless_interrupts(LOADERS[name], endless, length=20, runs=40, calls=calls) > 10


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_saved_in_a_signal_handler_goes_on_with_the_batch_that_was_being_made(name):
    assert count_sound_saves(LOADERS[name], endless, length=20, runs=40, calls=1200) > 10


@pytest.mark.parametrize("sampler_splits", [False, True])
def test_ranks_go_on_together_when_only_one_was_interrupted_inside_the_loader(sampler_splits):
    def rank_main(topology, interrupts):
        def collate(rows):
            if topology.rank and loader.position and interrupts:
                raise interrupts.pop()
            return rows

        sampler = TokenBudget(30, topology.rank, 2) if sampler_splits else TokenBudget(30)
        dataloader = DataLoader(range(30), batch_sampler=sampler, collate_fn=collate)
        loader, got = prepare(dataloader, already_sharded=sampler_splits, topology=topology), []
        try:
            for batch in loader:
                got.append(batch)
                if not (topology.rank and interrupts):
                    break
        except KeyboardInterrupt:
            pass
        return got + take(loader, 12)

    assert run_threads(2, lambda t: rank_main(t, [KeyboardInterrupt()])) == run_threads(2, lambda t: rank_main(t, []))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@pytest.mark.parametrize("name", [*LOADERS, "workers"])
def test_a_copy_goes_on_by_itself_or_is_refused_with_a_remedy(name, duplicate):
    make = LOADERS.get(name, lambda: prepare(DataLoader(ways.Strided(range(99)), 2, collate_fn=list, num_workers=2)))
    with make() as loader:
        take(loader, 3)
        if name in LOADERS.keys() - STREAMS.keys():
            with pytest.raises(ConfigError, match="load_state_dict"):
                duplicate(loader)
        else:
            with duplicate(loader) as twin:
                assert take(twin, 9) == take(loader, 9)


class HoledStream(ways.Stream):
    def __iter__(self):
        return (Holed(15)[row] for row in self.rows)


def fail_on_one_rank():
    rank = dist.get_rank()
    loaders = {
        "row": lambda: prepare(DataLoader(Holed(15), 2, collate_fn=list)),
        "last row of a pass": lambda: prepare(DataLoader(Holed(47), 2, collate_fn=list), repeat=True),
        "worker": lambda: prepare(DataLoader(Holed(15), 2, collate_fn=list, num_workers=1)),
        "collate_fn": lambda: prepare(DataLoader(Holed(-1), 2, collate_fn=picky)),
        "own split": lambda: prepare(
            DataLoader(Holed(15), batch_sampler=TokenBudget(48, rank, 2), collate_fn=list), already_sharded=True
        ),
        "stream": lambda: prepare(DataLoader(HoledStream(range(48)), 2, collate_fn=list, num_workers=1)),
        "batches": lambda: prepare(DataLoader(ways.Stream([{"id": n}] for n in range(48)), None, collate_fn=picky)),
        "own stream": lambda: prepare(
            DataLoader(HoledStream(range(rank, 48, 2)), 2, collate_fn=list), already_sharded=True
        ),
    }
    return {name: train(make()) for name, make in loaders.items()}


def test_an_error_on_one_rank_is_raised_on_all():
    first, second = run_processes(2, fail_on_one_rank, timeout=90)
    for name in first:
        assert "no such picture" in first[name][0], name
        assert "no such picture" in second[name][0], name
        assert first[name][1] == second[name][1], name


@pytest.mark.parametrize("streams", [False, True])
def test_data_that_stalls_is_an_error_at_the_timeout_and_loses_no_row(streams):
    stalls = [5]

    def collate(rows):
        if stalls and stalls[0] in rows:
            stalls.clear()
            threading.Event().wait()
        return rows

    dataloader, got = DataLoader(ways.Stream(range(8)) if streams else range(8), 2, collate_fn=collate), []
    loader = prepare(dataloader, already_sharded=streams, timeout=0.5)
    with pytest.raises(DataError, match=r"nothing for 0.5 s"):
        got += loader
    assert [*got, *loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("already_sharded", [None, True])
@pytest.mark.parametrize("kind", ways.WHOLE_STREAMS)
def test_an_interrupt_inside_a_stream_is_survived_or_refused_and_never_changes_the_order(kind, already_sharded):
    class Interrupted(ways.Stream):
        def __init__(self, countdown):
            self.inner, self.countdown = kind(range(10)), countdown.pop

        def __iter__(self):
            for row in self.inner:
                if self.countdown():
                    raise KeyboardInterrupt
                yield row

    def make(stop_at=None):
        dataloader = DataLoader(Interrupted([row == stop_at for row in range(999)][::-1]), 2, collate_fn=list)
        return prepare(dataloader, already_sharded=already_sharded)

    unbroken = make()
    take(unbroken, 6)
    state, expected = unbroken.state_dict(), take(unbroken, 9)
    for stop_at in range(30):
        loader, got, is_loaded = make(stop_at), [], False
        try:
            while len(got) < len(expected):
                with suppress(KeyboardInterrupt):
                    is_loaded = is_loaded or not loader.load_state_dict(state)
                    got.extend(loader)
            assert got == expected, stop_at
        except SamestepError as error:
            assert "other rows" in str(error)
            assert kind not in (ways.Stream, ways.Rewinding, ways.Seeking, ways.WithSetEpoch)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["stream", "own generator", "own stream", "Loader"])
def test_an_interrupt_at_any_call_leaves_trainings_generators_alone(name):
    make, before = LOADERS.get(name, lambda: Loader(ways.Table(9), 2, collate_fn=list)), generator_states()
    for number in range(1, 900, 3):
        loader = make()
        with suppress(KeyboardInterrupt), at_call(number, interrupt):
            take(loader, 2)
        assert generator_states() == before, number
