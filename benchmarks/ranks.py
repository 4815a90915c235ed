"""Real ranks, over gloo."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from benchmarks.runner import FORK


def on_ranks(size, function):
    """Each rank's result of `function()`. Rank 0 is this process."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(max(size - 1, 1), FORK) as processes:
        others = [processes.submit(_rank, function, rank, size, folder) for rank in range(1, size)]
        return [_rank(function, 0, size, folder), *(other.result() for other in others)]


def _rank(function, rank, size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), size, rank)
    dist.barrier()
    result = function()
    dist.barrier()
    dist.destroy_process_group()
    return result
