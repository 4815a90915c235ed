import os
import random
import time

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from samestep import BatchSizeNotFoundError, ConfigError, DataError, SamestepError, StateError, Topology, prepare
from samestep.loader.loader import Loader
from tests.foreign.helpers import flat, generator_states, on_ranks, saved, take
from tests.support.ranks import run_threads


class Numbers(IterableDataset):
    def __init__(self, rows):
        self.rows, self.read, self.epoch = list(rows), 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for row in self.rows:
            self.read += 1
            yield row


class Stateful(Numbers):
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        while self.done < len(self.rows):
            self.done, self.read = self.done + 1, self.read + 1
            yield self.rows[self.done - 1] + 1000 * self.epoch


class Noisy(Numbers):
    def __iter__(self):
        return (row + random.random() for row in random.sample(self.rows, len(self.rows)))


def parquet_stream(folder, *sizes):
    files = [str(folder / f"{number}.parquet") for number in range(len(sizes))]
    for number, (file, size) in enumerate(zip(files, sizes, strict=True)):
        pq.write_table(pa.table({"id": range(sum(sizes[:number]), sum(sizes[:number]) + size)}), file)
    return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)


def ids(rows):
    return [int(row["id"]) for row in rows]


def gathered(size, make, **options):
    """The rows of one epoch without padding, after a check that all ranks had equally many batches."""

    def rank_main(topology):
        with prepare(make(topology.rank), topology=topology, **options) as loader:
            return [loader.gather(batch) for batch in loader]

    ranks = run_threads(size, rank_main)
    assert ranks == [ranks[0]] * size
    return flat(ranks[0])


def test_an_unshuffled_stream_keeps_its_order_collate_fn_and_drop_last(tmp_path):
    stream = parquet_stream(tmp_path, 7, 2, 5)
    bare = DataLoader(stream, 4, collate_fn=ids, drop_last=True)
    loader = prepare(bare)
    assert isinstance(loader, Loader)
    assert list(loader) == list(bare)
    assert gathered(3, lambda _: DataLoader(stream, 2, collate_fn=ids)) == list(range(14))
    assert gathered(2, lambda _: DataLoader(stream, 4, collate_fn=ids), split_batches=True) == list(range(14))


def test_a_shuffled_stream_gets_a_new_order_each_epoch_and_resumes(tmp_path):
    stream = parquet_stream(tmp_path, 7, 5).shuffle(seed=1)
    loader, resumed = (prepare(DataLoader(stream, 1, collate_fn=ids)) for _ in range(2))
    begun = take(loader, 3)
    resumed.load_state_dict(saved(loader))
    assert (rest := list(resumed)) == list(loader)
    assert sorted(flat(begun + rest)) == list(range(12)) != flat(begun + rest) != flat(list(loader))


@pytest.mark.parametrize("lanes", [None, 4])
def test_uneven_files_and_a_filter_that_empties_one_give_each_row_once(tmp_path, lanes):
    stream = parquet_stream(tmp_path, 100, 60, 20).filter(lambda row: row["id"] < 160)
    assert sorted(gathered(2, lambda _: DataLoader(stream, 7, collate_fn=ids), lanes=lanes)) == list(range(160))


def test_one_file_or_a_plain_stream_with_workers_gives_each_row_once(tmp_path):
    stream = parquet_stream(tmp_path, 9)
    assert gathered(2, lambda _: DataLoader(stream, 2, collate_fn=ids)) == list(range(9))
    assert gathered(1, lambda _: DataLoader(Numbers(range(8)), 2, collate_fn=list, num_workers=2)) == list(range(8))


def test_a_costly_map_runs_once_per_row(tmp_path):
    calls = []
    stream = parquet_stream(tmp_path, *[40] * 5).map(lambda row: calls.append(row["id"]) or row)
    assert sorted(gathered(2, lambda _: DataLoader(stream, 4, collate_fn=ids), lanes=4)) == list(range(200))
    assert sorted(calls) == list(range(200))


def test_batches_of_other_lengths_and_strings_work_on_two_ranks():
    rows = [{"tokens": torch.ones(6), "text": "six"}, {"tokens": torch.ones(9), "text": "nine"}]
    for data in (rows, Numbers(rows)):
        ranks = run_threads(2, lambda topology, data=data: list(prepare(DataLoader(data), topology=topology)))
        assert [(batch["tokens"].shape, batch["text"]) for (batch,) in ranks] == [((1, 6), ["six"]), ((1, 9), ["nine"])]


def test_a_stream_from_accelerate_is_split_once():
    def make(rank):
        dataloader = DataLoader(Numbers(range(11)), 2, collate_fn=list)
        return prepare_data_loader(dataloader, num_processes=2, process_index=rank)

    assert gathered(2, make) == list(range(11))


def test_a_streams_batch_size_must_be_the_frameworks():
    with pytest.raises(ConfigError, match=r"micro-batch size is 3.*batches of 2"):
        prepare(DataLoader(Numbers(range(8)), 2)).configure(micro_batch_size=3)


def test_a_stream_of_ready_batches_is_dealt_out_whole():
    def make(_):
        return DataLoader(Numbers([i, i + 1] for i in range(0, 10, 2)), batch_size=None)

    assert gathered(2, make) == gathered(2, make, batch_size=2) == list(range(10))
    unknown = prepare(make(0))
    unknown.configure(micro_batch_size=8)
    assert (list(unknown), unknown.epoch) == (list(make(0)), 1)
    with pytest.raises(BatchSizeNotFoundError, match="Numbers"):
        _ = unknown.total_batch_size
    loader, resumed = on_ranks(2, make, batch_size=2)
    loader.seek(4)
    resumed.load_state_dict(saved(loader))
    assert (loader.total_batch_size, take(loader, 1), take(resumed, 1), resumed.position) == (4, [[4, 5]], [[6, 7]], 8)


def test_a_stream_that_is_split_by_rank_needs_already_sharded(tmp_path):
    stream = parquet_stream(tmp_path, 6, 6)
    for split in (lambda rank: split_dataset_by_node(stream, rank, 2), lambda rank: stream.shard(2, rank)):

        def make(rank, split=split):
            return DataLoader(split(rank), 2, collate_fn=ids)

        assert sorted(gathered(2, make, already_sharded=True)) == list(range(12))
        try:
            assert sorted(gathered(2, make)) == list(range(12))
        except SamestepError as error:
            assert "already_sharded" in str(error)


def test_a_stream_that_is_not_split_after_all_is_refused():
    with pytest.raises(DataError, match="same rows on every rank"):
        gathered(2, lambda _: DataLoader(Numbers(range(8)), 2), already_sharded=True)


@pytest.mark.parametrize("kind", ["plain", "stateful", "noisy", "datasets", "shuffled datasets"])
def test_streams_that_split_themselves_end_together_and_resume_at_any_batch(tmp_path, kind):
    files = parquet_stream(tmp_path, 9, 6) if kind == "datasets" else None
    if kind == "shuffled datasets":  # Not from Parquet: datasets sleeps for seconds when such a shuffle is left early.
        files = datasets.Dataset.from_dict({"id": range(13)}).to_iterable_dataset(num_shards=2)

    def rank_main(topology):
        def make():
            if files:
                stream = split_dataset_by_node(files, topology.rank, 2)
                stream = stream.shuffle(seed=1, buffer_size=4) if "shuffled" in kind else stream
            else:
                rows = [range(9), range(9, 15)][topology.rank]
                stream = {"plain": Numbers, "stateful": Stateful, "noisy": Noisy}[kind](rows)
            dataloader = DataLoader(stream, 2, collate_fn=ids if files else list)
            return prepare(dataloader, already_sharded=True, topology=topology)

        loader, batches, states = make(), [], []
        for _ in range(3):
            for batch in loader:
                batches.append(batch)
                states.append(saved(loader))
        assert (len(batches), loader.position) in ((15, 45), (12, 39))
        for done, state in enumerate(states[:6], 1):
            resumed = make()
            resumed.load_state_dict(state)
            assert take(resumed, len(batches) - done) == batches[done:]
        return states

    first, second = run_threads(2, rank_main)
    assert first == second


def test_a_streams_own_state_spares_the_replay():
    streams = Stateful(range(100)), Stateful(range(100))
    loader, resumed = (prepare(DataLoader(stream, 2, collate_fn=list), already_sharded=True) for stream in streams)
    take(loader, 45)
    resumed.load_state_dict(saved(loader))
    assert (flat(list(resumed)), streams[1].read) == (list(range(90, 100)), 10)


def test_a_self_split_stream_gives_the_same_with_workers_and_leaves_the_generators_alone():
    def make(workers):
        return prepare(DataLoader(Noisy(range(9)), 2, collate_fn=list, num_workers=workers), already_sharded=True)

    before, loader = generator_states(), make(0)
    first = take(loader, 2)
    with make(2) as resumed:
        resumed.load_state_dict(saved(loader))
        assert (rest := take(resumed, 8)) == take(loader, 8)
    assert sorted(map(int, flat(first + rest[:3]))) == list(range(9))
    assert first != rest[3:5]
    assert generator_states() == before


def test_a_self_split_stream_refuses_other_rows_and_other_rank_counts():
    def make(rows, size=1):
        return prepare(DataLoader(Numbers(rows), 2), already_sharded=True, topology=Topology.simulated(0, size))

    loader, other = make(range(10)), make(range(1, 11))
    take(loader, 2)
    other.load_state_dict(saved(loader))
    with pytest.raises(StateError, match="Batch 2 of pass 0 has other rows"):
        take(other, 1)
    with pytest.raises(StateError, match=r"rank count was 1 and is now 2.*samestep\.Loader"):
        make(range(10), 2).load_state_dict(saved(loader))


def test_an_error_in_one_ranks_stream_is_raised_on_all():
    class Failing(Numbers):
        def __iter__(self):
            return (1 / row for row in self.rows)

    def rank_main(topology):
        stream = Failing(range(3 + topology.rank, topology.rank - 9, -1))
        with pytest.raises(DataError, match="rank 0: ZeroDivisionError"):
            list(prepare(DataLoader(stream), already_sharded=True, topology=topology))

    run_threads(2, rank_main)


def test_the_ranks_of_a_self_split_stream_draw_differently_in_collate_fn():
    def make(rank):
        return DataLoader(Numbers([rank]), collate_fn=lambda _: random.random())

    first, second = map(list, on_ranks(2, make, already_sharded=True))
    assert first != second


@pytest.mark.parametrize("pause", [0, 0.3])  # After a pause, the loader is waiting already.
def test_a_worker_that_dies_while_it_sends_tensors_is_named(pause):
    class Dying(Numbers):
        def __iter__(self):
            yield from self.rows
            time.sleep(pause)
            os._exit(0)

    with pytest.raises(DataError, match="A worker has died"):
        list(prepare(DataLoader(Dying(range(20)), 2, num_workers=1), already_sharded=True))
