"""The time of a training step on a stream whose `collate_fn` takes as long as the step. Both are sleeps."""

import time
from functools import partial
from itertools import islice

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import samestep
from benchmarks import peers
from benchmarks.setting import SHRINK
from benchmarks.timing import Case

SECONDS, WORKERS, BATCH = 0.1, 4, 256
STEPS = 128 // SHRINK  # At this batch size they cross several borders of a round.


class Written(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for number in range(worker.id, 10**9, worker.num_workers):
            yield {"input_ids": [number] * 16}


def _collate(rows):
    time.sleep(SECONDS)
    return torch.tensor([len(row["input_ids"]) for row in rows])


def _dataloader(stream):
    return DataLoader(stream(), BATCH, collate_fn=_collate, num_workers=WORKERS)


def _train(build):
    batches = iter(build())
    next(batches)
    start = time.perf_counter()
    for _ in islice(batches, STEPS):
        time.sleep(SECONDS)
    return {"seconds": (time.perf_counter() - start) / STEPS}


_documents = partial(peers.shuffled, "documents")
_LOADERS = {
    "samestep": lambda: samestep.Loader(_documents(), BATCH, collate_fn=_collate, num_workers=WORKERS, repeat=True),
    "prepare": lambda: samestep.prepare(_dataloader(_documents)),
    "dataloader": partial(_dataloader, _documents),
    "prepare_written": lambda: samestep.prepare(_dataloader(Written)),
    "dataloader_written": partial(_dataloader, Written),
}
CASES = {name: Case(partial(_train, build), runs=1) for name, build in _LOADERS.items()}
