"""What works with megatron.core alone."""

import subprocess
import sys

import pytest

import samestep
from tests.megatron.data import parquet_stream
from tests.megatron.launch import Remote


@pytest.mark.parametrize(
    "check",
    [
        "fast_batches_equal_megatrons",
        "token_rows_equal_megatrons_samples",
        "other_settings_take_the_data_sets_own_samples",
        "deferred_indices_give_the_same_data",
        "a_used_source_pickles_without_its_files",
    ],
)
def test_against_gpt_dataset(megatron, check):
    assert megatron.call(1, Remote(f"checks.{check}")).codes == [0]


def test_tensors_come_from_workers_though_megatron_has_replaced_their_unpickling(megatron):
    assert megatron.call(1, Remote("checks.tensors_come_from_workers")).codes == [0]


@pytest.mark.parametrize("split", ["tensor_model", "pipeline_model", "context"])
def test_a_hand_written_loop_splits_the_data_over_the_data_parallel_ranks_only(megatron, split):
    alone = samestep.Loader(parquet_stream(megatron.cwd / "train-*.parquet"), 1)
    order = [batch["input_ids"][0].tolist() for batch in alone]
    results = megatron.call(4, Remote("checks.core_loop"), {f"{split}_parallel_size": 2}).events
    assert sorted(rank for _, rank, _, _ in results) == [0, 0, 1, 1]
    for too_early, rank, size, rows in results:
        assert "initialize_model_parallel" in too_early
        assert size == 2 and rows == order[rank::2]


def test_importing_the_hook_and_its_adapter_does_not_import_megatron():
    code = "import sys, samestep.megatron.saved, samestep_adapters.megatron_datasets; print('megatron' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
