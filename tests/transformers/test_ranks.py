"""Trainer in real processes, with and without DeepSpeed. Each launch runs many cases."""

import json
from itertools import islice

import deepspeed
import pytest
import torch.distributed as dist

from samestep import ConfigError, Loader
from samestep.transformers import Trainer
from tests.support.ranks import run_processes
from tests.transformers.jobs import ROWS, arguments, assert_continues, forget_accelerate, stream, table, train, trainer
from tests.transformers.test_evaluation import CASES, losses, predictions
from tests.transformers.test_packed import model_of

DATA = {"stream": stream, "table": table}
STEPS, SAVED = 6, (1, 4)
SECRET = "s3cr3t"


def deepspeed_config(stage, section=None, **more):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.
    sizes = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return {**sizes, "zero_optimization": {"stage": stage}, "samestep": section or {"seed": 5}, **more}


def make(folder, data, stage, **options):
    """Twelve samples a step, on any number of ranks. The seed is in the section, or else in the keyword."""
    forget_accelerate()
    config = {"init": {"samestep": {"seed": 5}}} if stage is None else {"deepspeed": deepspeed_config(stage)}
    accumulation = 6 // (dist.get_world_size() if dist.is_initialized() else 1)
    return trainer(folder, DATA[data](), max_steps=STEPS, gradient_accumulation_steps=accumulation, **config, **options)


MODES = [("stream", None), ("table", None), ("stream", 0), ("stream", 2), ("table", 3)]


def unbroken_and_resumed(folder):
    runs = {}
    for data, stage in MODES:
        own = folder / f"{data}-{stage}"
        runs[data, stage] = [train(make(own, data, stage))]
        assert (own / "checkpoint-1/global_step1").exists() == (stage is not None)
        for step in SAVED:
            runs[data, stage] += [train(make(own, data, stage, save_strategy="no"), own / f"checkpoint-{step}")]
    return runs


def resumed_elsewhere(folder):
    return {
        (data, stage): train(make(folder, data, stage, save_strategy="no"), folder / f"{data}-{stage}/checkpoint-4")
        for data, stage in MODES
        if not stage
    }


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return folder, run_processes(2, unbroken_and_resumed, folder)[0]


@pytest.mark.parametrize(("data", "stage"), MODES)
def test_two_ranks_train_on_one_ranks_steps_and_resume_bit_for_bit(two_ranks, tmp_path, data, stage):
    unbroken, *resumed = two_ranks[1][data, stage]
    assert unbroken.steps == train(make(tmp_path, data, None, save_strategy="no")).steps
    for step, run in zip(SAVED, resumed, strict=True):
        assert_continues(unbroken, run, step)


def test_a_checkpoint_of_two_ranks_resumes_on_three_and_on_one(two_ranks):
    folder, runs = two_ranks
    for mode, run in run_processes(3, resumed_elsewhere, folder)[0].items():
        assert_continues(runs[mode][0], run, 4, same_losses=False)
    alone = train(make(folder, "stream", None, save_strategy="no"), folder / "stream-None/checkpoint-4")
    assert_continues(runs["stream", None][0], alone, 4, same_losses=False)


def all_predictions(folder):
    return [predictions(folder, data(rows), **options) for data, rows, options in CASES], losses(folder)


def test_three_ranks_evaluate_and_predict_each_row_once_and_in_order_with_one_ranks_loss(tmp_path):
    expected = [(list(range(rows)),) * 2 for _, rows, _ in CASES], pytest.approx(losses(tmp_path), rel=1e-6)
    assert run_processes(3, all_predictions, tmp_path) == [expected] * 3


def samplers(folder):
    runs = {}
    for name, options in {
        "group_by_length": {"train_sampling_strategy": "group_by_length"},
        "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
        "split_batches": {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4},
    }.items():
        runs[name] = [
            train(trainer(folder / name, table(24), num_train_epochs=2, **options), checkpoint)
            for checkpoint in (None, folder / name / "checkpoint-8")
        ]
    return runs


def test_trainers_ways_of_sampling_split_once_and_resume(tmp_path):
    for unbroken, resumed in run_processes(2, samplers, tmp_path)[0].values():
        assert [sorted(unbroken.samples[at : at + 24]) for at in (0, 24)] == [list(range(24))] * 2
        assert len(unbroken.steps) == 12
        assert_continues(unbroken, resumed, 8)


def deepspeed_sections(folder):
    def made(init=None, **config):
        forget_accelerate()
        return trainer(folder, None, max_steps=1, init=init, deepspeed=deepspeed_config(0) | config)

    with pytest.raises(ConfigError, match="Keep one"):
        made({"samestep": {"seed": 6}})
    misspelt = deepspeed_config(0)
    misspelt["samstep"] = misspelt.pop("samestep")
    with pytest.raises(ConfigError, match="Did you mean 'samestep'"):
        trainer(folder, None, deepspeed=misspelt)

    table().to_parquet(folder / "rows.parquet")
    source = {"path": "parquet", "data_files": str(folder / "rows.parquet"), "storage_options": {"key": SECRET}}
    (folder / "ds.json").write_text(json.dumps(deepspeed_config(0, {"data": {"rows": source}})))
    forget_accelerate()
    first = trainer(folder, None, max_steps=ROWS // 2, save_steps=100, deepspeed=str(folder / "ds.json"))
    assert sorted(train(first).samples) == list(range(ROWS))
    first.save_model(folder / "checkpoint-11/final")
    assert first.model_wrapped.global_steps == ROWS // 2
    assert "samestep" in first.args.hf_deepspeed_config.config


def test_the_deepspeed_section_is_checked_and_its_credentials_stay_out_of_checkpoints(tmp_path):
    run_processes(1, deepspeed_sections, tmp_path)
    files = [path for path in (tmp_path / "checkpoint-11").rglob("*") if path.is_file()]
    assert {"training_args.bin", "mp_rank_00_model_states.pt"} < {path.name for path in files}
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def tensor_parallel(folder):
    def made(**options):
        forget_accelerate()
        config = deepspeed_config(0, tensor_parallel={"autotp_size": 2})
        rows = [{"input_ids": [number, 1], "labels": [number, 1]} for number in range(ROWS)]
        model = model_of("llama")
        seen = []
        model.register_forward_pre_hook(
            lambda _, __, inputs: seen.append(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
        )
        return Trainer(model, arguments(folder, max_steps=3, deepspeed=config, **options), train_dataset=rows), seen

    first, seen = made()
    first.train()
    steps, labels = seen.copy(), first.predict(first.train_dataset).label_ids[:, 0].tolist()
    second, resumed = made(save_strategy="no")
    second.train(str(folder / "checkpoint-1"))
    return steps, resumed, labels


def test_tensor_parallel_peers_get_equal_rows_and_predict_each_once(tmp_path):
    steps = [batch.tolist() for batch in islice(Loader(range(ROWS), 2, seed=5), 3)]
    assert run_processes(2, tensor_parallel, tmp_path) == [(steps, steps[1:], list(range(ROWS)))] * 2
