"""samestep beside Megatron's own loader: `python -m benchmarks.megatron_cases`.

Call `measure` in a process of its own. Where there is no triton, it changes how Megatron is imported.
"""

import json
import tempfile
import time
import types
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import samestep
from samestep.sources import Indexed
from tests.megatron import cpu_shim

SEQ_LENGTH, VOCABULARY, SAMPLES, REPEATS = 2048, 50257, 2048, 7


def measure():
    """For each case, both sides' CPU microseconds and how many times cheaper samestep is."""
    if not find_spec("triton"):
        cpu_shim.import_megatron("megatron.training")
    torch.set_num_threads(1)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, dataset in _datasets(Path(folder)).items():
            for size in (8, 1):
                ours, theirs = _loaders(dataset, size)
                for batch, expected in islice(zip(ours(), theirs(), strict=True), 32):
                    assert all(torch.equal(batch[key], expected[key]) for key in {*batch, *expected})
                results[f"{name}, micro-batch {size}, per sample"] = _race(ours, theirs, SAMPLES // size, SAMPLES)
    for ranks in (1, 64, 4096):
        results[f"sampling on {ranks} ranks, micro-batch 4, per batch"] = _race(*_samplers(4, ranks), 512, 512)
    return results


def _datasets(folder):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random, prefixes = np.random.default_rng(0), [str(folder / name) for name in ("web", "code")]
    for prefix in prefixes:
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
        for length in (1 + random.lognormal(6, 1, 10_000)).astype(int).tolist():
            builder.add_document(torch.from_numpy(random.integers(0, VOCABULARY, length)), [length])
        builder.finalize(f"{prefix}.idx")

    def build(blend):
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=SEQ_LENGTH,
            blend=blend,
            split="1,0,0",
            path_to_cache=str(folder),
            tokenizer=types.SimpleNamespace(eod=VOCABULARY - 1, vocab_size=VOCABULARY, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        return BlendedMegatronDatasetBuilder(GPTDataset, [SAMPLES, 0, 0], lambda: True, config).build()[0]

    return {"GPTDataset": build((prefixes[:1], None)), "blend": build((prefixes, [0.7, 0.3]))}


def _loaders(dataset, size):
    from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

    sampler = MegatronPretrainingSampler(len(dataset), 0, size, 0, 1)
    return lambda: samestep.Loader(dataset, size, shuffle=False), lambda: DataLoader(dataset, batch_sampler=sampler)


class _Indices(Indexed):
    """Data that costs nothing to fetch, which leaves the cost of the whole loader around it."""

    pure = True

    def __len__(self):
        return 10**12

    def identity(self):
        return {}

    def fetch(self, indices):
        return indices.tolist()

    batch = fetch


def _samplers(size, ranks):
    from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

    topology = samestep.Topology.simulated(0, ranks)
    return (
        lambda: samestep.Loader(_Indices(), size, shuffle=False, topology=topology),
        lambda: MegatronPretrainingSampler(10**12, 0, size, 0, ranks),
    )


def _race(ours, theirs, batches, per):
    """The best of several runs each, taken in turns."""

    def cost(make):
        started = time.process_time()
        for _ in islice(make(), batches):
            pass
        return (time.process_time() - started) * 1e6 / per

    samestep_us, megatron_us = np.min([(cost(ours), cost(theirs)) for _ in range(REPEATS)], axis=0).tolist()
    return {"samestep_us": samestep_us, "megatron_us": megatron_us, "ratio": megatron_us / samestep_us}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
