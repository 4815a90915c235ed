"""Pins the order, and states that every later release must open. Never change what golden/ already holds.

states.json and starts.json were written by commit 5e2401a: format 1. To add a case to the present format's record, name
it in CASES and run `python -m tests.state.test_golden`.
"""

import json
import random
from pathlib import Path

import datasets
import pytest

from samestep import Pack, mix, tokenize
from samestep.config.source import SourceConfig
from tests.support.data import Job, document

GOLDEN = Path(__file__).parent / "golden"
FORMAT_1, FORMAT_1_STARTS, FORMAT_2 = (GOLDEN / f"{name}.json" for name in ("states", "starts", "states-2"))
ROWS = [document(n) for n in range(50)]
SMALL = {"lanes": 2, "shuffle_buffer": 8}


def stream(kind, suffix):
    return datasets.load_dataset(kind, data_files=str(GOLDEN / f"part*.{suffix}"), split="train", streaming=True)


def parquet():
    return stream("parquet", "parquet")


def text():
    return SourceConfig(path="text", data_files=str(GOLDEN / "part*.txt"))


def images():
    return datasets.load_dataset("imagefolder", data_dir=str(GOLDEN / "images"), split="train", streaming=True)


def count_up(tens):
    yield from ({"id": 10 * ten + one} for ten in tens for one in range(9))


def draw(row):
    return {"id": int(random.random() * 10**6)}


class Trillion:
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return {"id": index}


class Drawn(Trillion):
    def __getitem__(self, index):
        return draw(index)


class Trip:
    def __iter__(self):
        return iter(ROWS)


CASES = {
    "list": lambda: (ROWS, {}),
    "a trillion rows": lambda: (Trillion(), {"seed": 7}),
    "indexed, random": lambda: (Drawn(), {}),
    "datasets.Dataset": lambda: (datasets.Dataset.from_list(ROWS), {"skip": [(2, 9), (30, 33)]}),
    "iterable": lambda: (Trip(), SMALL),
    "parquet": lambda: (parquet(), SMALL),
    "parquet, defaults": lambda: (parquet(), {}),
    "parquet, unshuffled": lambda: (parquet(), SMALL | {"shuffle": False}),
    "parquet, filter and random map": lambda: (parquet().filter(lambda row: row["id"] % 3).map(draw), SMALL),
    "parquet, batched map": lambda: (parquet().map(dict, batched=True, batch_size=5), SMALL),
    "parquet, shuffle and take": lambda: (parquet().shuffle(seed=1, buffer_size=6).take(40), SMALL),
    "json": lambda: (stream("json", "jsonl"), SMALL),
    "csv": lambda: (stream("csv", "csv"), SMALL),
    "arrow": lambda: (stream("arrow", "arrow"), SMALL),
    "webdataset": lambda: (stream("webdataset", "tar").map(lambda row: row["json"], remove_columns="__url__"), SMALL),
    "image folder": lambda: (images().map(lambda row: {"id": row["image"].width}), SMALL),
    "generator": lambda: (datasets.IterableDataset.from_generator(count_up, gen_kwargs={"tens": [0, 1, 2]}), SMALL),
    "interleaved": lambda: (datasets.interleave_datasets([stream("json", "jsonl")] * 2, [0.5, 0.5], seed=0), SMALL),
    "text, tokenized": lambda: (tokenize(text(), "openai-community/gpt2"), SMALL | {"pack": Pack(3)}),
    "concat": lambda: (parquet(), SMALL | {"pack": Pack(4)}),
    "best_fit": lambda: (ROWS, SMALL | {"pack": Pack(6, method="best_fit")}),
    "mix": lambda: (mix({"a": (parquet(), {0: 0.7, 25: 0.1}), "b": (ROWS[:7], 0.3)}), SMALL | {"repeat": True}),
}


def run(name, job, batches, state=None):
    data, options = CASES[name]()
    samples, state = job.run(data, batches, state, **options)
    return " ".join(str(sample).replace(" ", "") for sample in samples), state


def recorded(path):
    return json.loads(path.read_text()) if path.exists() else {}


def opened(name, state):
    data, options = CASES[name]()
    loader = Job(1, 2).loader(data, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("name", CASES)
def test_the_order_is_as_released(name):
    record = recorded(FORMAT_2)[name]
    assert run(name, Job(), 81)[0] == f"{record['before']} {record['after']}"


@pytest.mark.parametrize("name", recorded(FORMAT_1))
def test_a_run_that_began_under_format_1_has_that_order_from_its_start(name):
    record, loader = recorded(FORMAT_1)[name], opened(name, recorded(FORMAT_1_STARTS)[name])
    assert run(name, Job(), 81, loader.state_dict())[0] == f"{record['before']} {record['after']}"


@pytest.mark.parametrize(
    ("path", "name"), [pytest.param(p, n, id=f"{p.stem}, {n}") for p in (FORMAT_1, FORMAT_2) for n in recorded(p)]
)
def test_a_released_state_goes_on_in_the_same_order(path, name):
    record = recorded(path)[name]
    assert (loader := opened(name, record["state"])).position == 21
    assert run(name, Job(2, 2), 15, loader.state_dict())[0] == record["after"]


if __name__ == "__main__":
    records = recorded(FORMAT_2)
    for new in [name for name in CASES if name not in records]:
        before, saved = run(new, Job(1, 3), 7)
        records[new] = {"before": before, "state": saved, "after": run(new, Job(1, 3), 20, saved)[0]}
    FORMAT_2.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in records.items()) + "\n}\n")
