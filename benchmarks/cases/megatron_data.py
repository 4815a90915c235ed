"""Megatron's .bin files, its loader and its samplers."""

from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np

from benchmarks import megatron_cases
from benchmarks.corpora import made, token_matrices
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, SHRINK, VOCABULARY
from benchmarks.timing import Case, first_batch, one_pass
from samestep import Loader
from tests.megatron import cpu_shim

if not find_spec("triton"):
    cpu_shim.import_megatron("megatron.training")

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training.datasets.data_samplers import MegatronPretrainingRandomSampler

MANY_SAMPLES = 100_000_000 // SHRINK**2


def prepare():
    _gpt_dataset()  # Megatron saves its sample indices at the first use.
    (_folder() / "rows.bin").read_bytes()


def _folder():
    def write(folder):
        builder = IndexedDatasetBuilder(str(folder / "rows.bin"), dtype=np.uint16)
        for matrix in token_matrices():
            for row in matrix:
                builder.add_document(row, [SEQ_LENGTH])
        builder.finalize(str(folder / "rows.idx"))

    return made("megatron", write)


def _gpt_dataset():
    config = GPTDatasetConfig(
        blend=([str(_folder() / "rows")], None),
        path_to_cache=str(_folder()),
        split="1,0,0",
        random_seed=0,
        sequence_length=SEQ_LENGTH,
        tokenizer=SimpleNamespace(vocab_size=VOCABULARY, eod=VOCABULARY - 1, unique_identifiers={}),
        **dict.fromkeys(
            ["create_attention_mask", "eod_mask_loss", "reset_attention_mask", "reset_position_ids"], False
        ),
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()[0]


def _random_sampler():
    return MegatronPretrainingRandomSampler(None, MANY_SAMPLES, 0, MICRO_BATCH, 0, 1, data_sharding=True)


def _races():
    races = megatron_cases.measure()
    return {f"{name}: {side}": race[f"{side}_us"] for name, race in races.items() for side in ("samestep", "megatron")}


CASES = {
    # GPTDataset has shuffled its samples already.
    "samestep": Case(lambda: one_pass(lambda: Loader(_gpt_dataset(), MICRO_BATCH, shuffle=False), key="tokens")),
    "samestep_start": Case(lambda: first_batch(lambda: Loader(range(MANY_SAMPLES), MICRO_BATCH))),
    "sampler_start": Case(lambda: first_batch(_random_sampler), runs=1),
    "races": Case(_races, runs=1),
}
