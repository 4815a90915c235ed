"""A stream's workers decode and collate ahead of training, and nothing else shows that they do."""

import multiprocessing
import os
import random
import threading
import time
from itertools import islice

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from samestep import DataError, Loader, Pack, mix, prepare
from tests.support.data import Files, document, through_json
from tests.support.epochs import across_epochs
from tests.support.ranks import run_processes

SIZES = [19, 51, 2, 27]


class Encoded(Files):
    """Like images, its rows are of use only once they are decoded."""

    decodes = True

    def to_rows(self, table):
        return [{"id": row["id"], "decoded_by": os.getpid()} for row in table.to_pylist()]


class Written(IterableDataset):
    def __iter__(self):
        return map(document, range(30))


def drawing(rows):
    return [torch.as_tensor(row["input_ids"]).tolist() for row in rows], random.random(), torch.rand(()).item()


def process_of(rows):
    return os.getpid()


def trained(loader, batches, changes=()):
    """Each batch, with the state after it. Before some batches the accumulation changes."""
    with loader:
        seen = []
        for batch in islice(across_epochs(loader), batches):
            seen.append((batch, loader.state_dict()))
            if len(seen) in changes:
                loader.configure(grad_accum_steps=changes[len(seen)])
        return seen


@pytest.mark.parametrize("seed", range(10))
def test_batches_draws_states_and_resumes_are_those_without_workers(seed):
    draw = random.Random(seed)
    mixed, arrow, size, accumulation = seed % 3 == 0, seed % 2 == 0, draw.randint(1, 3), draw.choice([1, 2, 6])
    options = {
        "grad_accum_steps": accumulation,
        "repeat": mixed or seed % 4 == 1,
        "drop_last": draw.random() < 0.5,
        "shuffle_buffer": draw.choice([4, 12, 40]),
        "pack": Pack(8) if seed % 5 == 2 else None,
        "skip": draw.choice([[], [[5, 11]]]),
    }

    def loader(num_workers):
        data = Files(SIZES, arrow=arrow)
        data = mix({"a": (data, 2), "b": (Files([7, 7]), 1)}) if mixed else data
        return Loader(data, size, collate_fn=drawing, num_workers=num_workers, **options)

    expected = trained(loader(0), 48)
    assert trained(loader(draw.randint(1, 2)), 48) == expected
    resumed, done = loader(1), draw.randrange(1, 30)
    resumed.load_state_dict(through_json(expected[done - 1][1]))
    assert [batch for batch, _ in trained(resumed, 10)] == [batch for batch, _ in expected[done : done + 10]]
    changes = {2 * accumulation: 3, 2 * accumulation + 9: 1}
    assert trained(loader(1), 30, changes) == trained(loader(0), 30, changes)


@pytest.mark.parametrize("repeat", [False, True])
def test_each_batch_is_collated_once_and_during_the_step_before_also_at_the_borders_of_rounds(repeat):
    calls = multiprocessing.Value("i")

    def counting(rows):
        with calls.get_lock():
            calls.value += 1

    options = {"shuffle_buffer": 8, "num_workers": 2, "repeat": repeat}
    with Loader(Files([40, 40]), 2, collate_fn=counting, **options) as loader:
        for done, _ in enumerate(islice(loader, 40), 1):
            deadline = time.monotonic() + 60
            while calls.value < min(done + 1, 40):
                assert time.monotonic() < deadline, f"nobody works on the batch after batch {done}"
                time.sleep(0.001)
    assert calls.value <= 44 if repeat else calls.value == 40


@pytest.mark.parametrize("collate_fn", [None, lambda rows: {"decoded_by": [row["decoded_by"] for row in rows]}])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_rows_are_decoded_where_they_are_collated(collate_fn, num_workers):
    loader = Loader(Encoded(SIZES, arrow=True), 4, collate_fn=collate_fn, num_workers=num_workers)
    decoders = {int(pid) for batch in loader for pid in batch["decoded_by"]}
    assert len(decoders - {os.getpid()}) == num_workers and len(decoders) == max(num_workers, 1)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_prepare_collates_a_written_stream_in_as_many_workers_as_the_dataloader_has(batch_size):
    with prepare(DataLoader(Written(), batch_size, collate_fn=process_of, num_workers=2)) as loader:
        assert len(set(loader) - {os.getpid()}) == 2


class Rejected(ValueError):
    pass


def rejecting(rows):
    if any(row["id"] == 20 for row in rows):
        raise Rejected("row 20 is bad")
    return [row["id"] for row in rows]


def until_error(num_workers, collate_fn=rejecting):
    seen, children = [], set(psutil.Process().children())
    options = {"shuffle": False, "lanes": 1, "shuffle_buffer": 8, "num_workers": num_workers, "timeout": 60}
    loader = Loader(Files(SIZES), 2, collate_fn=collate_fn, **options)
    with pytest.raises(Exception) as caught:
        seen.extend(loader)
    assert set(psutil.Process().children()) <= children
    return seen, loader.state_dict(), caught.type, str(caught.value)


def with_and_without_workers():
    return until_error(0), until_error(2)


def test_an_error_comes_at_its_own_batch_with_its_own_type_and_text_and_reaches_all_ranks():
    alone, *ranks = with_and_without_workers(), *run_processes(2, with_and_without_workers, timeout=120)
    for without, with_workers in (alone, *ranks):
        assert without[0] and with_workers == without
    assert alone[0][2:] == (Rejected, "row 20 is bad")
    assert {rank[1][2] for rank in ranks} == {Rejected, DataError}


def raise_with_a_lock(rows):
    raise KeyError("no such column", threading.Lock())


@pytest.mark.parametrize(
    ("collate_fn", "message"),
    [
        (raise_with_a_lock, "KeyError: ('no such column'"),
        (lambda rows: os._exit(1), "A worker has died"),
        (lambda rows: threading.Lock(), "must be picklable"),
    ],
)
def test_what_cannot_come_back_from_a_worker_is_an_error_that_says_so(collate_fn, message):
    seen, _, kind, text = until_error(1, collate_fn)
    assert (seen, kind) == ([], DataError) and message in text
