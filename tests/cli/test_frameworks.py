"""The commands on checkpoints that the real frameworks wrote, against what those trained on."""

import json

import pytest
import torch
import transformers

from tests.accelerate import test_accelerate
from tests.cli.support import FILES, numbers, shown
from tests.deepspeed import jobs as deepspeed_jobs
from tests.megatron.launch import Launcher
from tests.support.ranks import run_processes
from tests.transformers import jobs as trainer_jobs


def assert_reads_from_the_nearest(cli, config, folder, steps, step, nearest):
    """`steps` has the numbers that each step trained on."""
    report = cli.json("show", config, "--step", step, "--checkpoint", folder)
    assert (shown(report), report["read_from"]) == ([steps[step]], str(folder / nearest))
    number = steps[step][0]
    file, rows = next(each for each in FILES.items() if number in each[1])
    found = cli.json("find", config, file, rows.index(number), "--checkpoint", folder)
    assert found["steps"] == [each for each in steps if number in steps[each]]


def pairs(rows):
    return (torch.tensor([row["number"] for row in rows]),) * 2


def under_deepspeed(config, folder, until, resize_at=None):
    engine, loader = deepspeed_jobs.initialize(config, None, collate_fn=pairs)
    engine.load_checkpoint(str(folder))

    def after_step(engine):
        if engine.global_steps == resize_at:
            engine.set_train_batch_size(4)
        engine.save_checkpoint(str(folder))

    return deepspeed_jobs.train(engine, loader, until, after_step)


def test_deepspeed_with_a_schedule_and_another_rank_count(cli, tmp_path):
    section, folder = numbers(tmp_path, batch_size_schedule={"16": 12, "50": 4}), tmp_path / "run"
    config = deepspeed_jobs.config(batch=8) | {"samestep": section}
    steps = deepspeed_jobs.samples(run_processes(2, under_deepspeed, config, folder, 4))
    steps += deepspeed_jobs.samples(run_processes(1, under_deepspeed, config, folder, 9))
    for flags in ([], ["--checkpoint", folder], ["--checkpoint", folder / "global_step3"]):
        assert shown(cli.json("show", config, "--step", "1-9", *flags)) == steps
    assert_reads_from_the_nearest(cli, config, folder, dict(enumerate(steps, 1)), 7, "global_step6")
    state = cli.json("state", folder)
    assert (state["framework"], state["step"], state["position"]) == ("DeepSpeed", 9, sum(map(len, steps)))
    report = cli.json("check", config, "--ranks", 2, "--checkpoint", folder / "global_step3")
    assert (report["global_batch_size"], report["grad_accum_steps"], report["checkpoint"]["step"]) == (12, 3, 3)


def test_deepspeed_goes_on_with_the_batch_size_that_the_script_set(cli, tmp_path):
    config, folder = deepspeed_jobs.config(batch=8) | {"samestep": numbers(tmp_path)}, tmp_path / "run"
    steps = deepspeed_jobs.samples(run_processes(1, under_deepspeed, config, folder, 4, 2))
    assert shown(cli.json("show", config, "--step", "1-4", "--checkpoint", folder / "global_step2")) == steps
    error = cli.error("check", config, "--ranks", 4, "--checkpoint", folder)
    assert "4 from the checkpoint is not a multiple of 8" in error


def under_trainer(folder, section):
    """Three steps of a stock Trainer, four more that start the data afresh, and two of another run, in order."""
    stock = trainer_jobs.trainer(folder / "run", trainer_jobs.table(), cls=transformers.Trainer, max_steps=3)
    trainer_jobs.train(stock)
    options = {"init": {"samestep": section}, "gradient_accumulation_steps": 2}
    late = trainer_jobs.trainer(folder / "run", None, max_steps=7, ignore_data_skip=True, **options)
    steps = trainer_jobs.train(late, resume=True).steps
    options["init"] = {"samestep": {"data": section["data"]}}
    in_order = trainer_jobs.trainer(
        folder / "sorted", None, max_steps=2, train_sampling_strategy="sequential", **options
    )
    return steps, trainer_jobs.train(in_order).steps


def test_trainer_whose_steps_are_ahead_of_the_loaders(cli, tmp_path):
    section, folder = numbers(tmp_path), tmp_path / "run"
    ((steps, in_order),) = run_processes(1, under_trainer, tmp_path, section)
    for checkpoint in (folder, folder / "checkpoint-5", folder / "checkpoint-5/trainer_state.json"):
        assert shown(cli.json("show", section, "--step", "4-7", "--checkpoint", checkpoint)) == steps
    assert_reads_from_the_nearest(cli, section, folder, dict(enumerate(steps, 4)), 6, "checkpoint-5")
    assert "knows the steps from 4 on" in cli.error("show", section, "--step", 3, "--checkpoint", folder)
    text = cli.text("state", folder)
    assert "checkpoint-7\n" in text and "4 from step 4" in text and '"seed": 42' in text
    assert "resumes after step 7, at position 16" in cli.text("check", section, "--ranks", 4, "--checkpoint", folder)
    words = "show", {"data": section["data"]}, "--step", "1-2", "--checkpoint", tmp_path / "sorted"
    assert shown(cli.json(*words)) == in_order == [[0, 1, 2, 3], [4, 5, 6, 7]]

    flags = "--ranks", 1, "--global-batch-size", 4, "--checkpoint", folder / "checkpoint-3"
    assert "holds no data state" in cli.error("check", section, *flags)
    assert '"start_position" 6' in cli.text("check", section | {"start_position": 6}, *flags)


def under_accelerate(folder):
    for kind in ("table", "foreign"):
        test_accelerate.train(folder / kind, kind, until=2)


def test_accelerate_with_both_kinds_of_loader(cli, tmp_path):
    run_processes(1, under_accelerate, tmp_path)
    reports = [cli.json("state", tmp_path / kind / "2") for kind in ("table", "foreign")]
    assert [(each["kind"], each["position"]) for each in reports] == [("Loader", 12), ("prepare", 12)]
    assert reports[0]["sources"][0]["passes"] == 12 / trainer_jobs.ROWS


@pytest.fixture
def megatron(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()


def test_megatron_with_its_own_seed_and_schedule(cli, megatron, corpus, tmp_path):
    data = {
        "prose": {"path": "text", "data_files": str(corpus / "prose/*.txt"), "weight": 3},
        "code": {"path": "json", "data_files": str(corpus / "code/*.jsonl")},
    }
    section = {"data": data, "tokenizer": str(corpus / "tokenizer"), "pack": {"seq_length": 16}, "shuffle_buffer": 64}
    (config := tmp_path / "config.json").write_text(json.dumps(section))
    folder = tmp_path / "run"
    flags = (
        f"--samestep-config {config} --save {folder} --load {folder} --seed 77 --step-batch-size-schedule '0:4 128:8'"
    )
    # Megatron saves and exits where the batch size changes.
    runs = [megatron.pretrain(flags, ranks=ranks, without=["--global-batch-size"]) for ranks in (1, 2)]
    steps = [[sample["tokens"][1] for sample in step] for run in runs for step in run.steps().values()]
    assert [len(step) for step in steps] == [4, 4, 8, 8, 8, 8]
    for checkpoint in (folder, folder / "iter_0000003", folder / "iter_0000003/samestep.json"):
        report = cli.json("show", config, "--step", f"1-{len(steps)}", "--checkpoint", checkpoint)
        assert steps == [
            [[i for part in sample["documents"] for i in part["values"]["input_ids"]] for sample in step["samples"]]
            for step in report["steps"]
        ]
    report = cli.json("show", config, "--step", 5, "--checkpoint", folder)
    assert report["read_from"] == str(folder / "iter_0000003")
    document = report["steps"][0]["samples"][0]["documents"][0]
    assert document["values"]["input_ids"] == steps[4][0][: len(document["values"]["input_ids"])]
    assert 5 in cli.json("find", config, document["unit"], document["row"], "--checkpoint", folder)["steps"]
    state = cli.json("state", folder)
    assert (state["framework"], state["step"], state["settings"]["seed"]) == ("Megatron", len(steps), 77)
    words = "check", config, "--ranks", 4, "--micro-batch-size", 2, "--checkpoint", folder
    assert f"resumes after step {len(steps)}" in cli.text(*words)
    assert "seed was 77 and is now 1234" in cli.error(*words, "--seed", 1234)
