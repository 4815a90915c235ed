"""The adapter under a real loader."""

import itertools
import json

import psutil
import pytest
import torch
from datasets import Array2D, Features, IterableDataset, interleave_datasets

from samestep import Loader
from samestep.errors import SamestepError
from samestep.sources.opening import open_data
from tests.adapters.datasets.support import bag, load, pieces, write
from tests.support.ranks import run_threads

PIPELINES = {
    "tables": lambda data: data.shuffle().remove_columns("text"),
    "random map": lambda data: data.filter(lambda row: row["id"] % 5).map(
        lambda batch: {"id": [i + torch.rand(()).item() for i in batch["id"]]}, batched=True, batch_size=7
    ),
    "interleaved": lambda data: interleave_datasets([data.shuffle(1, buffer_size=9), data.skip(5)], [0.4, 0.6], 2),
    "endless": lambda data: data.repeat(None),
}


def steps(data, ranks, count, state=None, **options):
    """The ids of `count` steps of six samples, and the state after them."""

    def rank(topology):
        with Loader(data, 6 // ranks, lanes=3, shuffle_buffer=12, repeat=True, topology=topology, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            ids = [loader.gather(batch["id"]).tolist() for batch in itertools.islice(loader, count)]
            return ids, json.dumps(loader.state_dict())

    return run_threads(ranks, rank)[0]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_resumes_on_other_rank_counts_give_the_unbroken_run(corpus, pipeline):
    def build():
        return PIPELINES[pipeline](load(corpus, "parquet"))

    resumed, state = [], None
    for ranks, count in (2, 5), (3, 11), (1, 3), (2, 21):
        ids, state = steps(build(), ranks, count, state)
        resumed += ids
    assert resumed == steps(build(), 1, 40, num_workers=2)[0]


def test_a_data_set_that_repeats_without_end_does_not_end(corpus):
    data = load(corpus, "jsonl")
    rows = [row for (row,) in itertools.islice(Loader(data.repeat(None), 1, collate_fn=list), 3 * 87)]
    assert bag(rows) == bag(list(data) * 3)


@pytest.mark.parametrize(
    "split",
    [lambda data, rank: data.shard(2, rank), lambda data, rank: data.filter(lambda row: row["id"] % 2 == rank)],
)
def test_a_data_set_that_is_split_by_rank_is_refused(corpus, split):
    data = load(corpus, "parquet")
    with pytest.raises(SamestepError, match="already_sharded"):
        run_threads(2, lambda topology: next(iter(Loader(split(data, topology.rank), 2, topology=topology))))


def test_array_features_become_tensors(tmp_path):
    write(tmp_path / "a.jsonl", [{"x": [[1, 2], [3, 4]]}] * 2)
    (batch,) = Loader(load(tmp_path, "jsonl", features=Features(x=Array2D((2, 2), "int32"))), 2)
    assert batch["x"].tolist() == [[[1, 2], [3, 4]]] * 2


def test_a_unit_among_many_touches_no_other_and_leaves_no_descriptor(corpus):
    class Shards(list):
        visits = 0

        def __iter__(self):
            Shards.visits += len(self)
            return super().__iter__()

    data = IterableDataset.from_generator(lambda n: iter([{"n": n[0]}]), gen_kwargs={"n": Shards(range(20_000))})
    streams = open_data(data.map(dict)), open_data(load(corpus, "parquet").repeat(5000))
    Shards.visits, descriptors = 0, psutil.Process().num_fds()
    for unit in range(0, 20_000, 201):
        assert next(pieces(streams[0], unit, 8))[0] == [{"n": unit}]
        assert next(pieces(streams[1], unit, 8))[0][0]["id"] == 100 * (unit % 4)
    assert (Shards.visits, psutil.Process().num_fds() <= descriptors) == (0, True)
