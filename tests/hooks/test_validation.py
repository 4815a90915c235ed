"""Validation and training loss per source under DeepSpeed, Accelerate and Trainer, against a loop over documents."""

import csv
import json
import os
import pickle
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

import samestep
from samestep.loader.losses import SourceLosses
from samestep.transformers import Trainer
from tests.deepspeed import jobs
from tests.support.ranks import run_processes
from tests.transformers.conftest import fresh_accelerate  # noqa: F401
from tests.transformers.jobs import arguments, forget_accelerate

RANGES = {"code": range(1, 10), "web": range(10, 20)}
ROWS = {"code": 1, "web": 11}
PACKED = {"pack": {"seq_length": 12, "method": "best_fit"}}
BALANCED = {"balance": {"layout": "flat"}}


def documents(name, count):
    draw = np.random.default_rng(count)
    return [draw.choice(RANGES[name], length).tolist() for length in draw.choice([2, 3, 7, 12], count)]


def write(folder):
    for name, count in ROWS.items():
        for split, rows in (("train", documents(name, 40)), ("valid", documents(name, count))):
            (folder / f"{name}-{split}.jsonl").write_text(
                "".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows)
            )


def section(folder, options):
    files = {name: (f"{folder}/{name}-train.jsonl", f"{folder}/{name}-valid.jsonl") for name in ROWS}
    data = {name: {"path": "json", "data_files": train, "validation": valid} for name, (train, valid) in files.items()}
    return {"data": data, "repeat": True, **options}


def gpt(dropout=0.1):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 20, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    return GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


@torch.no_grad()
def oracle(logits_of):
    """Each source's mean loss, and under None that of all labels."""
    losses = {}
    for name, count in ROWS.items():
        rows = map(torch.tensor, documents(name, count))
        losses[name] = torch.cat([cross_entropy(logits_of(ids)[:-1], ids[1:], reduction="none") for ids in rows])
    return {name: each.mean().item() for name, each in (losses | {None: torch.cat([*losses.values()])}).items()}


def per_source(model):
    model.eval()
    return {name: loss for name, loss in oracle(lambda ids: model(ids[None]).logits[0]).items() if name}


class Tally:
    """The training loss of each source, by the ids of its labels."""

    def __init__(self, model):
        self.totals = torch.zeros(2, 2)
        model.register_forward_hook(self.add, with_kwargs=True)

    def add(self, model, args, kwargs, output):
        if model.training:
            labels = kwargs["labels"][:, 1:]
            losses = cross_entropy(output.logits.detach()[:, :-1].transpose(1, 2), labels, reduction="none")
            for line, own in zip(self.totals, ((labels > 0) & (labels < 10), labels >= 10), strict=True):
                line += torch.stack([losses[own].sum(), own.sum()])

    def take(self):
        totals, self.totals = self.totals, torch.zeros(2, 2)
        if dist.is_initialized():
            dist.all_reduce(totals)
        return {name: (loss / count).item() for name, (loss, count) in zip(RANGES, totals, strict=True) if count}


def under_deepspeed(folder, options, stage, evaluates):
    monitor = {"enabled": True, "output_path": str(folder), "job_name": f"{stage}-{evaluates}"}
    settings = jobs.config(section(folder, options), batch=8, zero_optimization={"stage": stage}, csv_monitor=monitor)
    engine, loader = jobs.initialize(settings, None, gpt)
    tally, found, steps = Tally(engine.module), None, []
    for _, batch in zip(range(4), loader, strict=False):
        if evaluates:  # Also in the middle of a step.
            found = found or samestep.deepspeed.evaluate(engine, micro_batch_size=3)
            samestep.deepspeed.evaluate(engine)
        output = engine(**batch)
        loader.record_loss(output.logits)
        engine.backward(output.loss * loader.loss_weight)
        engine.step()
        steps.append((batch["input_ids"].tolist(), output.loss.item()))
    assert loader.losses() == pytest.approx(tally.take(), rel=1e-5)
    loader.close()
    return found, steps


def when_few_record(folder):
    """The collections of losses while no rank records any, and the sources that have one once rank 1 alone does."""
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "few"}
    engine, loader = jobs.initialize(jobs.config(section(folder, PACKED), batch=4, csv_monitor=monitor), None, gpt)
    counts = []
    with (
        mock.patch("samestep.deepspeed.steps._ASK_EVERY", 3),
        mock.patch.object(SourceLosses, "collect", autospec=True, side_effect=SourceLosses.collect) as collect,
    ):
        for step, batch in zip(range(6), loader, strict=False):
            output = engine(**batch)
            if step > 1 and dist.get_rank():
                loader.record_loss(output.logits)
            engine.backward(output.loss)
            engine.step()
            counts.append(collect.call_count)
    with loader:
        return counts, sorted(loader.losses())


def bigram():
    torch.manual_seed(0)
    return [nn.Embedding(20, 8), nn.Linear(8, 20)]


def in_a_pipeline(folder):
    def loss(logits, labels):
        return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    def model():
        return PipelineModule(bigram(), num_stages=2, loss_fn=loss, partition_method="uniform")

    engine, loader = jobs.initialize(jobs.config(section(folder, PACKED), batch=4), None, model)
    engine.set_batch_fn(lambda batch: batch and (batch["input_ids"], batch["labels"]))
    found = samestep.deepspeed.evaluate(engine)
    engine.train_batch()
    assert samestep.deepspeed.evaluate(engine) != found
    assert engine.train_batch() > 0 and loader.position == 8
    loader.close()
    return found


def under_accelerate():
    accelerator, model = Accelerator(cpu=True), gpt()
    rows = {name: [{"input_ids": ids} for ids in documents(name, count)] for name, count in ROWS.items()}
    data = samestep.mix({name: (each, 1) for name, each in rows.items()})
    loader = samestep.Loader(data, 2, repeat=True, pack=samestep.Pack(12, method="best_fit"), validation=rows)
    model.transformer.drop.eval()
    model, loader = accelerator.prepare(model, loader)
    before = torch.get_rng_state(), random.getstate(), [each.training for each in model.modules()]

    def drawing(batch):
        return model(**batch).loss + 0 * torch.rand(()) * random.random()

    found = samestep.accelerate.evaluate(accelerator, model)
    assert samestep.accelerate.evaluate(accelerator, model, drawing) == found
    assert torch.get_rng_state().equal(before[0])
    assert (random.getstate(), [each.training for each in model.modules()]) == before[1:]
    forget_accelerate()
    return found


def under_trainer(folder, options):
    model = gpt()
    more = {"max_steps": 4, "logging_steps": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
    more |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    more |= {"eval_on_start": True}
    trainer = Trainer(model=model, args=arguments(folder / "out", **more), samestep=section(folder, options))
    trainer.remove_callback(transformers.PrinterCallback)
    tally, expected = Tally(model), []

    class Compare(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                expected.append({name: logs[f"samestep/{name}/loss"] for name in RANGES})
                assert expected[-1] == pytest.approx(tally.take(), rel=1e-5)

    trainer.add_callback(Compare)
    trainer.train()
    untrained, *later = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
    best = min(entry["eval_loss"] for entry in later)
    assert len(expected) == 2 and trainer.state.best_metric == best == pytest.approx(trainer.evaluate()["eval_loss"])
    forget_accelerate()
    return {name: untrained[f"eval_{name}_loss" if name else "eval_loss"] for name in (*RANGES, None)}


def on_two_ranks(folder):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return {
        "trainer": [under_trainer(folder, options) for options in (PACKED, BALANCED)],
        "accelerate": under_accelerate(),
        "zero 3": [under_deepspeed(folder, PACKED, 3, evaluates) for evaluates in (True, False)],
        "flat": [under_deepspeed(folder, BALANCED, 2, evaluates) for evaluates in (True, False)],
        "few": when_few_record(folder),
        "pipeline": in_a_pipeline(folder),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    write(folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return run_processes(2, on_two_ranks, folder, timeout=120)


@pytest.mark.parametrize("case", ["zero 3", "flat"])
def test_deepspeed_gives_the_mean_over_each_sources_labels_and_trains_as_without(ranks, case):
    for (found, steps), (_, undisturbed) in (rank[case] for rank in ranks):
        assert found == pytest.approx(per_source(gpt()), rel=1e-5)
        assert steps == undisturbed


def test_both_losses_reach_deepspeeds_monitor(ranks, folder):
    def read(name):
        with Path(folder, "3-True", f"{name}_loss.csv").open() as file:
            return [(int(samples), float(value)) for samples, value in list(csv.reader(file))[1:]]

    for name, loss in ranks[0]["zero 3"][0][0].items():
        assert read(f"Validation_{name}")[0] == (0, pytest.approx(loss))
        assert [samples for samples, _ in read(f"Train_Data_{name}")] == [8, 16]


def test_the_monitor_seldom_asks_for_losses_until_a_rank_records_some(ranks):
    (counts, names), other = (rank["few"] for rank in ranks)
    assert counts == [1, 1, 1, 2, 3, 4] and names and (counts, names) == other


def test_all_stages_of_a_pipeline_get_the_losses(ranks):
    expected = oracle(nn.Sequential(*bigram()))
    assert [rank["pipeline"] for rank in ranks] == [pytest.approx({name: expected[name] for name in ROWS})] * 2


def test_accelerate_gives_the_same_on_one_rank_and_on_two(ranks):
    assert [under_accelerate(), *(rank["accelerate"] for rank in ranks)] == [pytest.approx(per_source(gpt()))] * 3


def test_trainer_evaluates_without_an_eval_dataset(ranks, tmp_path):
    write(tmp_path)
    model = gpt().eval()
    expected = pytest.approx(oracle(lambda ids: model(ids[None]).logits[0]), rel=1e-5)
    assert [under_trainer(tmp_path, PACKED), *ranks[0]["trainer"], *ranks[1]["trainer"]] == [expected] * 5


def test_a_model_without_logits_trains_and_is_evaluated(folder, tmp_path):
    class OnlyLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*bigram())

        def forward(self, input_ids, labels):
            return {"loss": cross_entropy(self.layers(input_ids[:, :-1]).transpose(1, 2), labels[:, 1:])}

    options = arguments(tmp_path, max_steps=2, save_strategy="no")
    trainer = Trainer(model=OnlyLoss(), args=options, samestep=section(folder, PACKED))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(oracle(trainer.model.layers)[None])
    trainer.train()
    assert [name for name in trainer.state.log_history[0] if name.endswith("loss")] == ["loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(oracle(trainer.model.layers)[None])


class OwnModel(nn.Module):
    def __init__(self, ignored):
        super().__init__()
        self.layers, self.ignored = nn.Sequential(*bigram()), ignored

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids)
        return {"loss": cross_entropy(logits.transpose(1, 2), labels, ignore_index=self.ignored), "logits": logits}


@pytest.mark.parametrize("case", ["pickled", "compiled", "ignores -1", "ignores 20"])
def test_the_training_loss_of_a_mix_disturbs_no_model(tmp_path, case):
    ignored = {"ignores -1": -1, "ignores 20": 20}.get(case, -100)
    model, graphs = OwnModel(ignored), []
    rows = {name: [{"input_ids": [n, n, 0], "labels": [n + 1, n + 1, ignored]}] * 4 for name, n in (("a", 1), ("b", 5))}
    if case == "compiled":
        model.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)

    class Save(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            assert case != "pickled" or pickle.dumps(model)

    data = samestep.mix({name: (each, 1) for name, each in rows.items()})
    options = arguments(tmp_path, max_steps=3, save_strategy="no")
    trainer = Trainer(model=model, args=options, train_dataset=data, callbacks=[Save])
    trainer.train()
    assert len(graphs) == (case == "compiled") and trainer.state.global_step == 3
    for log in trainer.state.log_history[:3] if ignored < 0 else ():
        assert (log["samestep/a/loss"] + log["samestep/b/loss"]) / 2 == pytest.approx(log["loss"], abs=1e-4)


def test_accelerates_trackers_get_the_steps_of_the_whole_run(tmp_path):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            logged.append((step, values))

    def start(**options):
        accelerator = Accelerator(cpu=True, log_with=Tracker())
        accelerator.init_trackers("run")
        loader = samestep.Loader([{"input_ids": [1, 2, 3]}] * 9, 2, pack=samestep.Pack(3), holdout=1)
        return accelerator, samestep.accelerate.prepare(accelerator, loader, **options)

    logged, (accelerator, loader) = [], start()
    steps = len(list(loader))
    accelerator.save_state(tmp_path)
    accelerator, loader = start(afresh_at_step=steps)
    accelerator.load_state(tmp_path)
    next(iter(loader))
    found = samestep.accelerate.evaluate(accelerator, gpt())
    assert logged == [(steps + 1, {"validation/data/loss": found["data"]})]


def test_evaluation_gives_no_losses_once_a_revision_has_removed_all_held_out_rows(tmp_path):
    def config(file, rows, **more):
        (tmp_path / file).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents("web", rows)))
        web = {"path": "json", "data_files": f"{tmp_path}/*.jsonl"}
        return {"data": {"web": web | {"holdout": 2}, "other": web}, "repeat": True, **PACKED, **more}

    Trainer(model=gpt(), args=arguments(tmp_path, max_steps=1), samestep=config("old.jsonl", 30)).train()
    (tmp_path / "old.jsonl").unlink()
    options = arguments(tmp_path, max_steps=2, eval_strategy="steps", save_strategy="no")
    trainer = Trainer(model=gpt(), args=options, samestep=config("new.jsonl", 40, revise_at=2))
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 2 and "eval_loss" not in trainer.evaluate()
    loader = samestep.accelerate.prepare(trainer.accelerator, trainer._progress.loader)
    assert loader.has_validation and samestep.accelerate.evaluate(trainer.accelerator, gpt()) == {}


def test_evaluating_without_validation_data_is_refused(tmp_path):
    rows = [{"input_ids": [1, 2]}] * 4
    with pytest.raises(ValueError, match='Give a source "holdout" rows'):
        Trainer(model=gpt(), args=arguments(tmp_path, eval_strategy="epoch"), train_dataset=rows)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(samestep.Loader(rows, 2))
    with pytest.raises(samestep.ConfigError, match='Give a source "holdout" rows'):
        samestep.accelerate.evaluate(accelerator, gpt())
