"""States that format 1's release saved after three batches, with the twelve batches that it gave next."""

import json
import random
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, get_worker_info

from samestep import Loader, Topology, prepare
from tests.foreign import ways
from tests.foreign.helpers import flat, saved, take


class Drawing(ways.Stream):
    def __iter__(self):
        return (100 * row + random.randrange(100) for row in random.sample(self.rows, len(self.rows)))


class FilePerWorker(ways.Stream):
    def __iter__(self):
        return iter(self.rows[info.id if (info := get_worker_info()) else 0 :: 2])


def stream(kind, workers=0, rows=14, init_fn=None, **options):
    dataloader = DataLoader(kind(range(rows)), 2, collate_fn=list, num_workers=workers, worker_init_fn=init_fn)
    return prepare(dataloader, **options)


SAME_ORDER = {
    "drawing Loader": lambda: Loader(Drawing(range(14)), 2, shuffle_buffer=3, collate_fn=list, seed=5),
    "drawing Loader with a worker": lambda: Loader(Drawing(range(14)), 2, num_workers=1, collate_fn=list),
    "drawing": lambda: stream(Drawing),
    "drawing in workers": lambda: stream(Drawing, 2, init_fn=random.seed),
    "strided": lambda: stream(ways.Strided, 2),
    "cut by worker_init_fn": lambda: stream(ways.Stream, 2, init_fn=ways.cut_by_info),
    "own drawing": lambda: stream(Drawing, already_sharded=True),
    "own strided": lambda: stream(ways.Strided, 2, already_sharded=True),
    "own strided with a state": lambda: stream(ways.StridedWithState, 2, already_sharded=True),
    "caching": lambda: Loader(ways.Caching(14), 2, collate_fn=ways.reading),
}
LOST_ROWS = {
    "file per worker": lambda: stream(FilePerWorker, 2, rows=20),
    "own file per worker": lambda: stream(FilePerWorker, 2, rows=20, already_sharded=True),
    "tail": lambda: prepare(
        DataLoader(range(9), batch_sampler=[[row] for row in range(9)], collate_fn=list),
        topology=Topology.simulated(0, 2),
    ),
}


def golden(name):
    return json.loads(Path(__file__).with_name("golden_streams.json").read_text())[name]


def with_resumes(make, state, count):
    batches = []
    for _ in range(count // 3):
        with make() as loader:
            loader.load_state_dict(state)
            batches += take(loader, 3)
            state = saved(loader)
    return batches


@pytest.mark.parametrize("name", SAME_ORDER)
def test_a_state_goes_on_in_the_same_order(name):
    assert with_resumes(SAME_ORDER[name], golden(name)["state"], 12) == golden(name)["next"]


@pytest.mark.parametrize("name", LOST_ROWS)
def test_a_state_goes_on_at_its_place_and_gets_the_rows_that_were_lost(name):
    rest = [6, 8, 0, 2] if name == "tail" else [12, 14, 16, 18, *range(1, 20, 2), 0, 2]
    assert flat(golden(name)["next"])[: len(rest)] != rest
    assert flat(with_resumes(LOST_ROWS[name], golden(name)["state"], 9))[: len(rest)] == rest
