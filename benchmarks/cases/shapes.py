"""Data of other shapes and sizes than the main corpus has."""

import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import peers
from benchmarks.corpora import FILES
from benchmarks.setting import MICRO_BATCH, SHRINK
from benchmarks.timing import passing
from samestep import Loader

OBJECTS = 65536 // SHRINK


def _row(number):
    return {"id": number, "title": f"row {number}", "input_ids": list(range(number % 1000, number % 1000 + 64))}


class ObjectStream(IterableDataset):
    def __iter__(self):
        return map(_row, range(OBJECTS))


class ObjectList:
    def __len__(self):
        return OBJECTS

    def __getitem__(self, number):
        return _row(number)


def _collate(rows):
    """What a user writes for such rows, since torch's default would turn the lists into one tensor for each place."""
    ids, tokens = (torch.tensor([row[name] for row in rows]) for name in ("id", "input_ids"))
    return {"id": ids, "title": [row["title"] for row in rows], "input_ids": tokens}


CASES = {
    "tiny": passing(lambda: Loader(peers.stream("tiny"), MICRO_BATCH), runs=2),
    "tiny_peer": passing(lambda: DataLoader(peers.shuffled("tiny", 2), MICRO_BATCH), runs=2),
    "long": passing(lambda: Loader(peers.stream("long"), MICRO_BATCH), runs=2),
    "long_peer": passing(lambda: DataLoader(peers.shuffled("long", 10, buffer_size=128), MICRO_BATCH), runs=2),
    "single": passing(lambda: Loader(peers.stream("rows"), 1), runs=2),
    "single_peer": passing(lambda: DataLoader(peers.shuffled("rows", 4), 1), runs=2),
    "object_stream": passing(lambda: Loader(ObjectStream(), MICRO_BATCH), runs=2),
    "object_stream_peer": passing(lambda: DataLoader(ObjectStream(), MICRO_BATCH, collate_fn=_collate), runs=2),
    "object_list": passing(lambda: Loader(ObjectList(), MICRO_BATCH), runs=2),
    "object_list_peer": passing(lambda: DataLoader(ObjectList(), MICRO_BATCH, True, collate_fn=_collate), runs=2),
    "onefold": passing(lambda: Loader(peers.stream("rows"), MICRO_BATCH), runs=1),
    "tenfold": passing(lambda: Loader(peers.stream("rows", 10 * FILES), MICRO_BATCH), runs=1),
}
