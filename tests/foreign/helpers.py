"""Samplers, data sets and drivers that the tests of `prepare` share."""

import ast
import json
import random
import sys
from functools import cache
from importlib.metadata import distribution
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from samestep import BatchLayout, Topology, prepare
from tests.support.epochs import across_epochs


@cache
def megatron_samplers(release="newest"):
    """The real classes, taken from their file: the rest of its package cannot be imported without a GPU."""
    file = "megatron/training/datasets/data_samplers.py"
    path = {
        "newest": distribution("megatron-core").locate_file(file),
        "0.20": Path(sys.prefix, "samplers", file),
        "bridge": Path(sys.prefix, "samplers/megatron/bridge/data/samplers.py"),
    }[release]
    classes = [node for node in ast.parse(Path(path).read_text()).body if isinstance(node, ast.ClassDef)]
    tree = ast.Module([*ast.parse("from __future__ import annotations").body, *classes], [])
    namespace = {"__name__": "my_trainer.samplers", "torch": torch, "np": np, "random": random, "Dataset": Dataset}
    exec(compile(tree, str(path), "exec"), namespace)
    return SimpleNamespace(**namespace)


class Rows(Dataset):
    """Row i is i. It records what is loaded in this process."""

    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class TokenBudget:
    """Batches of one to three rows, with no declared size."""

    def __init__(self, rows, rank=0, size=1):
        self.rows, self.rank, self.size, self.epoch = rows, rank, size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = iter(random.Random(self.epoch).sample(range(self.rows), self.rows)[self.rank :: self.size])
        for first in order:
            yield [first, *islice(order, first % 3)]

    def __len__(self):
        return sum(1 for _ in self)


class Declared:
    """Pairs of rows, split over the ranks by the sampler itself."""

    def __init__(self, rows, rank=0, size=1):
        self.batches, self.size = [[i, i + 1] for i in range(0, rows - 1, 2)][rank::size], size

    def batch_layout(self):
        return BatchLayout(2, sharded_over=self.size)

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def over(sampler, rows=1000, **options):
    """A DataLoader whose batches are the sampler's lists of indices."""
    return DataLoader(Rows(rows), batch_sampler=sampler, collate_fn=list, **options)


def plain(rows, batch_size, **options):
    return DataLoader(Rows(rows), batch_size, collate_fn=list, **options)


def on_ranks(size, make, **options):
    """A prepared loader for each simulated rank of `make(rank)`."""
    return [prepare(make(rank), topology=Topology.simulated(rank, size), **options) for rank in range(size)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def take(loader, count):
    """The next batches, across epochs."""
    return list(islice(across_epochs(loader), count))


def forking(dataloader):
    """The bare DataLoader, with workers that start as those of `prepare` do. Python's default is a fork server."""
    if dataloader.num_workers:
        dataloader.multiprocessing_context = "fork"
    return dataloader


def flat(nested):
    return [row for each in nested for row in flat(each)] if isinstance(nested, list | tuple) else [nested]


def generator_states():
    numpy = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2:], torch.get_rng_state().tolist()
