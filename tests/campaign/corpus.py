"""Uneven files on disk, and the ways in which the runs train on them."""

import json
import random
from itertools import count, islice

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, disable_progress_bars, load_dataset, load_from_disk

from samestep import Pack, mix

FILE_ROWS = (90, 7, 0, 61, 1, 130, 33)


def write_corpus(folder, scale=1):
    """Parquet files, JSONL files and a memory-mapped data set. No two rows have the same id."""
    disable_progress_bars()
    schema = pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int32())})
    rows = ({"id": n, "input_ids": [n * 32 + i for i in range(1 + n * 7 % 23)]} for n in count())
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(FILE_ROWS):
        table = pa.Table.from_pylist(list(islice(rows, size * scale)), schema)
        pq.write_table(table, folder / f"{number:04}.parquet", row_group_size=25 * scale)
        (folder / f"{number:04}.jsonl").write_text(
            "".join(f"{json.dumps(row)}\n" for row in islice(rows, size * scale))
        )
    Dataset(pa.Table.from_pylist(list(islice(rows, 211 * scale)), schema)).save_to_disk(folder / "indexed")
    return folder


def _stream(folder, builder, pattern):
    return load_dataset(
        builder, data_files=str(folder / pattern), split="train", streaming=True, cache_dir=str(folder / "cache")
    )


def _augment(row):
    return {"input_ids": [*row["input_ids"], random.randrange(1000)]}


def parquet(folder):
    return _stream(folder, "parquet", "*.parquet")


def jsonl(folder):
    return _stream(folder, "json", "*.jsonl").map(_augment).filter(lambda row: row["id"] % 5)


def indexed(folder):
    return load_from_disk(folder / "indexed")


def with_text(folder):
    """Batches that are larger than a pipe's buffer, so that a kill finds workers in the middle of a write."""
    return indexed(folder).with_transform(lambda rows: rows | {"text": [f"{n:40000}" for n in rows["id"]]})


def mixed(folder):
    return mix({"web": (parquet(folder), 5), "code": (jsonl(folder), {0: 1, 150: 4}), "books": (indexed(folder), 2)})


# Each recipe is a function that opens the data, and the options that it needs.
RECIPES = {
    "parquet": (parquet, {}),
    "jsonl, map, filter": (jsonl, {}),
    "indexed": (indexed, {}),
    "packed mix": (mixed, {"repeat": True, "pack": Pack(16)}),
    "parquet, concat": (parquet, {"pack": Pack(16)}),
    "jsonl, best fit": (jsonl, {"pack": Pack(16, method="best_fit")}),
    "indexed, concat": (indexed, {"pack": Pack(16)}),
    "indexed, long text": (with_text, {}),
    "mix": (mixed, {"repeat": True}),
}
