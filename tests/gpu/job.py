"""What the GPU checks share: the job that they run in, its data, and a Llama."""

from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import transformers

NCCL_SECONDS, VOCABULARY = 60, 512
TINY = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


@dataclass
class Job:
    """On the CPU, the same code runs over gloo, with nothing pinned and at toy sizes."""

    device: torch.device
    folder: Path

    def __post_init__(self):
        self.rank, self.size, self.on_gpu = dist.get_rank(), dist.get_world_size(), self.device.type == "cuda"

    def everyone(self, value):
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def synchronize(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def stream(self, name, make_rows):
        """The rows as a stream of five Parquet files of unequal size."""
        folder = self.folder / name
        if self.rank == 0 and not folder.exists():
            folder.mkdir()
            table = pa.Table.from_pylist(make_rows())
            borders = [len(table) * share // 20 for share in (0, 1, 9, 11, 17, 20)]
            for number in range(5):
                pq.write_table(table[borders[number] : borders[number + 1]], folder / f"{number}.parquet", 64)
        dist.barrier()
        files = sorted(map(str, folder.iterdir()))
        cache = str(self.folder / "cache")
        return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, cache_dir=cache)


def documents(count=96, median=12, sigma=0.6, longest=32):
    """Rows of random tokens, whose lengths are log-normal."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(median), sigma, count).astype(int).clip(4, longest)
    return [{"input_ids": random.integers(1, VOCABULARY, length).tolist()} for length in lengths]


def llama(device, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY | {"num_attention_heads": 2, "use_cache": False} | sizes)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
