"""Small token files, and providers over them."""

import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.distributed.checkpoint import FileSystemReader, load

import samestep
from tests.megatron.launch import SEQ_LENGTH, VOCABULARY

EOD = VOCABULARY - 1


def write_indexed(prefix, documents, *, seed, longest=40, dtype=np.uint16):
    """A .bin and .idx pair of random documents, written by Megatron."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random, builder = np.random.default_rng(seed), IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for length in random.integers(1, longest, documents).tolist():
        builder.add_document(torch.tensor([*random.integers(0, EOD, length - 1), EOD]), [length])
    builder.finalize(f"{prefix}.idx")


def write_files(events):
    write_indexed("web", 600, seed=1)
    write_indexed("code", 400, seed=2, dtype=np.int32)
    write_indexed("few", 5, seed=3)
    random = np.random.default_rng(3)
    for name, sizes in (("train", (3, 21, 0, 14)), ("valid", (9, 4))):
        for number, size in enumerate(sizes):
            rows = pa.array(random.integers(0, VOCABULARY, (size, SEQ_LENGTH + 1)).tolist(), pa.list_(pa.int32()))
            pq.write_table(pa.table({"input_ids": rows}), f"{name}-{number}.parquet", row_group_size=5)


def parquet_stream(pattern):
    return datasets.load_dataset("parquet", data_files=str(pattern), split="train", streaming=True)


def streams(sample_counts, vp_stage=None, train="train-*.parquet"):
    """A provider. The training stream ends before the run does."""
    return parquet_stream(train), parquet_stream("valid-*.parquet"), parquet_stream("valid-*.parquet")


def mixed(sample_counts):
    """A provider with no test data."""
    sources = {"train": (parquet_stream("train-*.parquet"), 0.75), "valid": (parquet_stream("valid-*.parquet"), 0.25)}
    return samestep.mix(sources), samestep.mix(sources), []


def own_batches(sample_counts, drop_last=True):
    """A provider that keeps its DataLoader, whose batches are in Megatron's form already."""
    texts = torch.randint(VOCABULARY, (20, SEQ_LENGTH + 1), generator=torch.Generator().manual_seed(0))
    constant = {"loss_mask": torch.ones(SEQ_LENGTH), "position_ids": torch.arange(SEQ_LENGTH)}
    samples = [{"tokens": text[:-1], "labels": text[1:], **constant} for text in texts]
    return torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True, drop_last=drop_last), None, None


def documents(sample_counts, vp_stage=None):
    """A provider of documents of very different lengths, of which different shares are trained on."""
    random = np.random.default_rng(0)
    lengths = random.choice([2, 3, 5, 30], 200).tolist()
    rows = [{"input_ids": random.integers(0, EOD, n), "loss_mask": random.random(n) < random.random()} for n in lengths]
    return rows, None, None


def read_weights(events, folders):
    """The whole weights in checkpoints of any layout."""
    for folder in folders:
        entries = FileSystemReader(folder).read_metadata().state_dict_metadata
        names = [name for name in entries if name.endswith(("weight", "bias")) and not name.startswith("optimizer")]
        weights = {name: torch.empty(entries[name].size) for name in sorted(names)}
        load(weights, checkpoint_id=folder, no_dist=True)
        with events.open("ab") as file:
            pickle.dump(torch.cat([each.flatten() for each in weights.values()]).numpy(), file)
