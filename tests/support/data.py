"""Small data for tests of the loaders, and ways to look at what a job trains on."""

import json
import random
from collections.abc import Sized
from dataclasses import dataclass
from itertools import accumulate, chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets import load_dataset

from samestep import Loader
from samestep.sources import Piece, Stream
from tests.support.epochs import across_epochs
from tests.support.ranks import run_threads


def document(number):
    """A row whose tokens tell which row they belong to, and where in it."""
    return {"id": number, "input_ids": [number * 100 + i + 1 for i in range(number * 7 % 13)]}


def files_of(sizes):
    return [
        [document(n) for n in range(stop - size, stop)] for size, stop in zip(sizes, accumulate(sizes), strict=True)
    ]


def parquet_stream(folder, sizes, row_group_size=7):
    schema = pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int32())})
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(files_of(sizes)):
        pq.write_table(pa.Table.from_pylist(rows, schema), folder / f"{number:02}.parquet", row_group_size)
    return open_parquet(folder)


def open_parquet(folder):
    return load_dataset("parquet", data_files=str(folder / "*.parquet"), split="train", streaming=True)


def unchanged(row):
    return row


class Files(Stream):
    """A stream of in-memory files, far quicker to open than a real one. It notes every row that it reads."""

    def __init__(self, sizes, keep=bool, arrow=False, marks=True, change=unchanged):
        self.content, self.units, self.read_ids = files_of(sizes), len(sizes), []
        self.keep, self.arrow, self.marks, self.change = keep, arrow, marks, change

    def ids(self):
        return [row["id"] for row in chain(*self.content) if self.keep(row)]

    def read(self, unit, mark, *, size, pass_index):
        for start in range(mark or 0, len(self.content[unit]), size):
            rows = self.content[unit][start : start + size]
            self.read_ids += [row["id"] for row in rows]
            rows = [self.change(row) for row in rows if self.keep(row)]
            yield Piece(pa.Table.from_pylist(rows) if self.arrow else rows, start + size if self.marks else None)

    def unit_name(self, unit):
        return f"file-{unit}"

    def identity(self):
        return {}

    def files(self):
        return [(self.unit_name(unit), str(len(rows))) for unit, rows in enumerate(self.content)]


class Rows:
    def __init__(self, change=lambda row: row):
        self.change = change

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.change(document(index))


KINDS = {
    "indexed": Rows,
    "stream": lambda change=lambda row: row: Files([20, 20], change=change),
    "replayed": lambda change=lambda row: row: Files([20, 20], change=change, marks=False),
}


def noisy(row):
    return {"id": hash((row["id"], random.random(), np.random.rand(), torch.rand(()).item()))}


class NoisyRows:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return noisy({"id": index})


def samples_of(batch):
    """A batch as one hashable value per sample."""
    return batch["id"].tolist() if "id" in batch else list(map(tuple, batch["input_ids"].tolist()))


def in_order(per_rank):
    """The samples that ranks with these batches trained on together."""
    return [sample for batches in zip(*per_rank, strict=True) for batch in batches for sample in batch]


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True))


def pass_starts(data, pack=None, skip=(), skip_bad_units=False, **_):
    """A function from a pass's number to the position where it begins. None if counting rows does not tell."""
    if pack or skip_bad_units or not isinstance(data, Files | Sized):
        return None
    rows = len(data.ids() if isinstance(data, Files) else data)
    skipped = {index for start, stop in skip for index in range(start, stop)}
    return lambda number: number * rows - sum(index < number * rows for index in skipped)


@dataclass
class Job:
    """A way to run training: it must not influence the order."""

    ranks: int = 1
    micro_batch_size: int = 1
    grad_accum_steps: int = 1
    num_workers: int = 0

    @property
    def step_size(self):
        return self.ranks * self.micro_batch_size * self.grad_accum_steps

    def loader(self, data, topology=None, **options):
        shape = {"grad_accum_steps": self.grad_accum_steps, "num_workers": self.num_workers, "topology": topology}
        return Loader(data, self.micro_batch_size, **shape, **options)

    def run(self, data, batches, state=None, **options):
        """The samples of so many micro-steps, through as many epochs as it takes, and the state after them."""

        def rank(topology):
            with self.loader(data, topology, **options) as loader:
                if state:
                    loader.load_state_dict(through_json(state))
                    assert loader.state_dict() == state
                endless = across_epochs(loader, pass_starts(data, **options))
                return [samples_of(batch) for batch in islice(endless, batches)], loader.state_dict()

        per_rank, states = zip(*run_threads(self.ranks, rank), strict=True)
        assert all(each == states[0] for each in states)
        return in_order(per_rank), states[0]
