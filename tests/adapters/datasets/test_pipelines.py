"""Any pipeline gives the rows of plain iteration, and goes on from any mark."""

import asyncio
import itertools
import os
import random
import threading
import uuid

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from datasets import Features, IterableDataset, Value, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

from samestep.errors import ConfigError
from samestep.sources.opening import open_data
from samestep_adapters.datasets.internals import BEFORE_5_1
from tests.adapters.datasets.support import bag, check_marks, load, pieces, read_all, write


def numbered(shards):
    for shard in shards:
        yield from ({"id": 1000 * shard + row, "text": f"made {row}"} for row in range(7 * shard))


def generated():
    return IterableDataset.from_generator(numbered, gen_kwargs={"shards": [3, 0, 1, 2]})


async def shout(row, index):
    await asyncio.sleep(0)
    return {"text": f"{row['text']}!{index}"}


def in_arrow(data):
    doubled = data.with_format("arrow").map(
        lambda table: table.set_column(0, "id", pc.multiply(table["id"], 2)), batched=True, batch_size=6
    )
    return doubled.with_format(None)


SPLITTABLE = {
    "map": lambda data: data.map(lambda row: {"id": row["id"] + 1}),
    "batched map": lambda data: data.map(lambda b: {"id": [3 * i for i in b["id"]]}, batched=True, batch_size=5),
    "map to more rows": lambda data: data.map(lambda b: {k: v * 2 for k, v in b.items()}, batched=True, batch_size=1),
    "arrow map": in_arrow,
    "filter": lambda data: data.filter(lambda row: row["id"] % 3),
    "batched filter": lambda data: data.filter(lambda b: [i % 5 > 0 for i in b["id"]], batched=True, batch_size=11),
    "rename": lambda data: data.rename_column("text", "body").rename_columns({"body": "text"}),
    "select": lambda data: data.select_columns(["id", "text"]),
    "cast": lambda data: data.cast(Features(id=Value("int32"), text=Value("large_string"))),
    "repeat": lambda data: data.repeat(2),
    "concatenate": lambda data: concatenate_datasets([data, data.filter(lambda row: row["id"] % 7)]),
}
ORDERED = {
    "take": lambda data: data.take(41),
    "skip": lambda data: data.skip(9),
    "indices": lambda data: data.map(lambda row, index: {"id": row["id"] + 1000 * index}, with_indices=True),
    "batched indices": lambda data: data.filter(
        lambda _, indices: [index % 7 > 0 for index in indices], with_indices=True, batched=True, batch_size=4
    ),
    "async": lambda data: data.map(shout, with_indices=True),
    "drop last": lambda data: data.map(lambda b: b, batched=True, batch_size=9, drop_last_batch=True),
    "one batch": lambda data: data.map(lambda b: {"id": b["id"][::-1]}, batched=True, batch_size=None),
    "interleave": lambda data: interleave_datasets([data, data.skip(3)]),
    "interleave all": lambda data: interleave_datasets(
        [data.take(5), data], [0.3, 0.7], 1, None, None, "all_exhausted"
    ),
    "interleave once": lambda data: interleave_datasets(
        [data, data.take(4)], [0.5, 0.5], seed=2, stopping_strategy="all_exhausted_without_replacement"
    ),
    "endless": lambda data: data.repeat(None).take(200),
    "shuffle and take": lambda data: data.shuffle(seed=4, buffer_size=30).take(50),
    "small shuffle and skip": lambda data: data.shuffle(seed=5, buffer_size=7).skip(4),
}
STEPS = {**SPLITTABLE, **ORDERED, "shuffle": lambda data: data.shuffle(seed=3, buffer_size=20)}


@pytest.fixture(scope="module")
def sources(corpus):
    loaded = {suffix: load(corpus, suffix) for suffix in ("parquet", "jsonl", "csv")}
    in_memory = datasets.Dataset.from_list(list(loaded["jsonl"])).to_iterable_dataset(4)
    return {**loaded, "generator": generated(), "memory": in_memory}


@pytest.mark.parametrize("source", ["parquet", "csv", "generator"])
@pytest.mark.parametrize("step", [*SPLITTABLE, *ORDERED])
def test_each_step_keeps_the_rows_and_their_order(sources, source, step):
    data = STEPS[step](sources[source])
    assert read_all(data) == list(data)
    assert (open_data(data).units >= 4) == (step in SPLITTABLE)
    check_marks(data, most=3)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPELINES", 60))))
def test_random_pipelines_give_the_rows_of_plain_iteration(sources, seed):
    rng = random.Random(seed)
    data = sources[rng.choice(list(sources))]
    for step in rng.sample([step for step in STEPS if step != "async"], rng.randint(2, 4)):
        data = STEPS[step](data)
    size = rng.choice([1, 8, 50])
    assert bag(read_all(data, size)) == bag(data)
    check_marks(data, size, most=2)


def test_columns_side_by_side_and_batches(sources):
    data = sources["parquet"]
    other = data.rename_columns({"id": "n", "text": "t"})
    for changed in [
        concatenate_datasets([data, other], axis=1),
        concatenate_datasets([data, other.map(lambda row: row).take(20)], axis=1),
        data.add_column("place", list(range(87))),
        data.remove_columns("text"),
        data.batch(10),
        data.shard(2, 1),
        data.reshard(),
        concatenate_datasets([data.repeat(0), data]),
        data.take(0),
    ]:
        assert read_all(changed) == list(changed)
        check_marks(changed)


@pytest.mark.newest
def test_batches_by_a_column(sources):
    data = sources["parquet"].map(lambda row: {"id": row["id"] // 100}).batch(by_column="id")
    assert read_all(data) == list(data)
    check_marks(data)


def test_a_batched_map_after_a_filter_sees_the_batches_of_its_unit(sources):
    data = sources["jsonl"].filter(lambda row: row["id"] % 4)
    data = data.map(lambda b: {"ids": [b["id"]]}, batched=True, batch_size=6, remove_columns=["id", "text"])
    assert read_all(data) == [row for shard in range(4) for row in data.shard(4, shard)]


@pytest.mark.parametrize("form", ["torch", "numpy", "arrow", "pandas", None])
@pytest.mark.parametrize("mapped", [False, True])
def test_formats_reach_a_collate_fn_as_in_plain_iteration(tmp_path, form, mapped):
    write(tmp_path / "a.parquet", [{"ids": [1, 2, 3][: i % 4], "x": i / 3, "text": str(i)} for i in range(1, 12)])
    data = load(tmp_path, "parquet")
    data = (data.map(lambda row: {"y": 1}) if mapped else data).with_format(form)
    show = pa.Table.to_pylist if form == "arrow" else repr
    assert list(map(show, read_all(data))) == list(map(show, data))


def test_column_operations_and_formats_stay_in_tables_and_need_no_process(sources):
    data = sources["parquet"].shuffle().with_format("torch").rename_column("id", "n").remove_columns("text")
    stream = open_data(data.cast(Features(n=Value("float64"))).select_columns("n"))
    assert stream.pure
    assert next(stream.read(0, None, size=2, pass_index=0)).rows == pa.table({"n": pa.array([0, 1], pa.float32())})


@pytest.mark.parametrize("source", ["parquet", "csv", "generator", "memory"])
def test_a_shuffle_is_left_to_the_loader_even_without_a_seed(sources, source):
    data = sources[source]
    for shuffled in data.shuffle(), data.shuffle(seed=1), data.shuffle().map(lambda row: row).shuffle():
        assert open_data(shuffled).shuffled
        assert read_all(shuffled) == list(data)
    assert not open_data(data).shuffled


@pytest.mark.parametrize(
    "build",
    [
        lambda data, other: concatenate_datasets([data, other]).shuffle(),
        lambda data, other: concatenate_datasets([data.shuffle(), other]).shuffle(),
        pytest.param(lambda data, other: data.shuffle().reshard(), marks=pytest.mark.newest),  # 4.8 fails by itself.
        lambda data, other: interleave_datasets([data.shuffle(), other], [0.5, 0.5]).shuffle(),
        lambda data, other: data.take(30).shuffle(),
    ],
)
def test_pipelines_without_seeds_are_the_same_each_time_they_are_built(sources, build):
    first, second = (open_data(build(sources["parquet"], sources["jsonl"])) for _ in range(2))
    assert (first.identity(), first.files(), read_all(first)) == (second.identity(), second.files(), read_all(second))


@pytest.mark.parametrize(("rows", "buffer_size"), [(2500, 300), (1040, 40), (40, 40), (30, 1000), (50, 1)])
def test_a_seeded_shuffle_holds_out_the_rows_of_plain_iteration(rows, buffer_size):
    data = datasets.Dataset.from_dict({"id": range(rows)}).to_iterable_dataset(3)
    data = data.shuffle(seed=1, buffer_size=buffer_size).skip(5)
    assert read_all(data, 100) == list(data)
    check_marks(data, 100)


def test_a_shuffle_of_many_shards_keeps_them_apart_and_is_told_from_an_interleaving(sources):
    many = datasets.Dataset.from_dict({"id": range(100)}).to_iterable_dataset(25).map(lambda row: row)
    for shuffled in many.shuffle(), many.shuffle().shuffle(), many.shuffle().filter(bool).shuffle(seed=1):
        assert (open_data(shuffled).units, read_all(shuffled)) == (25, list(many))
    for second in many.map(lambda row: {"id": -row["id"]}), many.take(3), many.filter(lambda row: row["id"] % 2):
        both = interleave_datasets([many.map(dict), second], stopping_strategy="all_exhausted_without_replacement")
        assert bag(read_all(both.shuffle())) == bag(both)


def test_a_step_that_is_not_known_is_refused_and_its_remedy_works(sources):
    class Sorted(datasets.iterable_dataset.SelectColumnsIterable):
        pass

    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    data = IterableDataset(Sorted(sources["parquet"]._ex_iterable, ["id"])).map(lambda row: row)
    with pytest.raises(ConfigError, match=r"does not know, Sorted.*IterableDataset of your own"):
        open_data(data)
    assert read_all(Wrapper()) == list(data)


def test_an_unseeded_shuffle_before_take_is_refused(sources):
    with pytest.raises(ConfigError, match=r"shuffle\(\) has no seed, so the take\(\)"):
        open_data(sources["parquet"].shuffle().take(3))


def test_an_endless_repeat_is_left_to_the_loader(sources):
    data = sources["parquet"]
    stream = open_data(data.repeat(None).map(lambda row: row))
    assert (stream.endless, read_all(stream)) == (True, list(data))
    first = open_data(concatenate_datasets([data.take(2).repeat(None), data]))
    assert [rows for rows, *_ in itertools.islice(pieces(first, 0, 8), 5)] == [list(data.take(2))] * 5
    assert read_all(data.filter(lambda row: False).repeat(None).take(1)) == []


def noisy(row):
    return {"noise": random.random() + np.random.random() + torch.rand(()).item()}


@pytest.mark.parametrize("step", ["batched map", "interleave all", "shuffle and take", "endless", "repeat"])
def test_random_draws_are_the_same_after_a_mark_and_new_in_each_pass(sources, step):
    data = STEPS[step](sources["parquet"].map(noisy).filter(lambda row: random.random() < 0.8))
    check_marks(data)
    draws = [row["noise"] for pass_index in (0, 1) for row in read_all(data, pass_index=pass_index)]
    assert len(set(draws)) == len(draws) > 80


def test_a_generator_draws_the_same_after_a_mark():
    check_marks(IterableDataset.from_generator(lambda: ({"x": random.random()} for _ in range(50))))


@pytest.mark.parametrize("step", [step for step in STEPS if step not in ("one batch", "take", "endless")])
def test_a_late_mark_runs_map_on_few_of_the_rows_before_it(tmp_path, step):
    rows = 6000 if BEFORE_5_1 and "shuffle and" in step else 1000  # That buffer goes back up to 2000 rows.
    write(tmp_path / "a.jsonl", [{"id": row, "text": ""} for row in range(rows)])
    calls, threads = [], threading.active_count()
    stream = open_data(STEPS[step](load(tmp_path, "jsonl").map(lambda row: calls.append(row) or {})))
    unit, size = stream.units - 1, 16
    marks = [mark for _, mark in pieces(stream, unit, size)]
    calls.clear()
    list(pieces(stream, unit, size, marks[-2]))
    assert len(calls) <= 0.384 * rows
    assert threading.active_count() <= threads


def test_first_rows_show_a_split_by_rank_and_run_no_other_map(sources):
    data, calls = sources["parquet"], []
    for split in [
        lambda rank: data.filter(lambda row: row["id"] % 2 == rank),
        lambda rank: data.filter(lambda row: row["id"] // 100 % 2 == rank),
        lambda rank: data.map(lambda batch: {name: batch[name][rank::2] for name in batch}, batched=True),
        lambda rank: data.map(lambda batch: {name: batch[name] * rank for name in batch}, batched=True),
        lambda rank: IterableDataset.from_generator(lambda: ({"id": i} for i in range(rank, 9, 2))),
        lambda rank: datasets.Dataset.from_dict({"id": range(rank, 8, 2)}).to_iterable_dataset(),
    ]:
        assert open_data(split(0).map(calls.append)).first_rows() != open_data(split(1)).first_rows()
    assert open_data(data.map(calls.append)).first_rows() == list(data.shard(4, 0))
    assert calls == []


def test_first_rows_agree_where_a_batched_map_only_adds_values_of_its_process(sources):
    data = sources["parquet"]

    def first_rows(rank):
        tagged = data.map(lambda batch: {"rank": [rank] * len(batch["id"])}, batched=True)
        chunked = tagged.map(
            lambda _: {"name": [uuid.uuid4().hex]}, batched=True, remove_columns=[*data.features, "rank"]
        )
        return open_data(chunked).first_rows()

    assert first_rows(0) == first_rows(1)


def test_what_would_be_split_twice_or_start_elsewhere_is_refused(sources, corpus):
    with pytest.raises(ConfigError, match=r"split_dataset_by_node.*already_sharded=True"):
        open_data(split_dataset_by_node(sources["parquet"], 0, 2).map(noisy))
    with pytest.raises(ConfigError, match=r"splits \['train'\]"):
        open_data(datasets.IterableDatasetDict(train=sources["parquet"]))
    data = load(corpus, "parquet")
    data.load_state_dict(data.state_dict())
    with pytest.raises(ConfigError, match="load_state_dict"):
        open_data(data)
