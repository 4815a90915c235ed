"""Changing the data of a DeepSpeed run at a resume."""

import json
import os
import signal
from functools import partial

import pytest
import torch
from deepspeed.runtime.dataloader import RepeatingLoader
from torch import nn
from torch.utils.data import DataLoader

from samestep import ConfigError, StateError
from samestep.deepspeed.saved import read_state
from tests.deepspeed import jobs
from tests.deepspeed.jobs import config, initialize, order, samples, train
from tests.support.changing_run import SAVE_INTERVAL, VOCABULARY, go_through_revisions
from tests.support.corpora import Corpus
from tests.support.ranks import run_processes


class Tokens(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, 2)

    def forward(self, batch):
        return super().forward(batch["input_ids"]).square().mean()


def logged_job(folder, launch):
    section = launch.section | {"pack": {"seq_length": launch.seq_length}}
    engine, loader = initialize(config(section, batch=launch.global_batch_size, micro=1), None, Tokens)
    engine.load_checkpoint(folder / "checkpoints")
    for batch in RepeatingLoader(loader):
        step, gathered = engine.global_steps + 1, loader.gather(batch["input_ids"]).tolist()
        if engine.global_rank == 0:
            with (folder / "log").open("a") as log:
                print(json.dumps([step, gathered]), file=log)
        engine.backward(engine(batch))
        engine.step()
        if engine.global_steps == step and not step % SAVE_INTERVAL:
            engine.save_checkpoint(folder / "checkpoints")
        if engine.global_steps == launch.until:
            return os.kill(os.getpid(), signal.SIGKILL) if launch.is_killed else None


def test_a_run_repeats_and_loses_no_token_through_revisions_a_kill_and_other_rank_counts(tmp_path):
    def run(launch):
        (tmp_path / "log").write_text("")
        if launch.is_killed:
            with pytest.raises(AssertionError, match=r"exit codes \[-9\]"):
                run_processes(launch.ranks, logged_job, tmp_path, launch)
        else:
            run_processes(launch.ranks, logged_job, tmp_path, launch)
        steps = {}
        for step, gathered in map(json.loads, (tmp_path / "log").read_text().splitlines()):
            steps.setdefault(step, []).extend(gathered)
        return steps

    go_through_revisions(tmp_path, run)
    assert [each["position"] for each in read_state(tmp_path / "checkpoints")["revisions"]] == [24, 72]


def afresh(folder):
    engine, loader = initialize()
    train(engine, loader, 2)
    engine.save_checkpoint(folder)
    with pytest.raises(StateError, match=r'"revise_at": 24.*"afresh_at_step": 2'):
        initialize(data=jobs.Numbers())[0].load_checkpoint(folder)

    build, expected = (
        partial(initialize, config({"afresh_at_step": 2}), jobs.Numbers()),
        order([12] * 3, jobs.Numbers()),
    )
    engine, loader = build()
    engine.load_checkpoint(folder)
    assert samples([train(engine, loader, 4)]) == expected[:2]
    assert {int(each["step"]) for each in engine.optimizer.state.values()} == {4}
    engine.save_checkpoint(folder)  # Its position is that of the first checkpoint.
    assert samples([jobs.resume(folder, build, 5)]) == expected[2:]

    with pytest.raises(ConfigError, match="revise_at needs an order that samestep owns"):
        initialize(config({"revise_at": 24}), DataLoader(jobs.NUMBERS, 2))


def test_afresh_at_step_keeps_the_optimizer_and_applies_to_one_checkpoint(tmp_path):
    run_processes(1, afresh, tmp_path)


def without_spent_files(folder):
    corpora = {name: Corpus(folder / name, "jsonl") for name in ("early", "late")}
    data = {name: {"path": "json", "data_files": str(folder / name / "*")} for name in corpora}
    data["early"]["weight"] = {"0": 1, "8": 0}
    for number, corpus in enumerate(corpora.values()):
        corpus.write("part", range(number * 100, number * 100 + 50))
    build = partial(
        initialize, config({"data": data, "repeat": True, "pack": {"seq_length": 4}}, batch=2), None, Tokens
    )
    engine, loader = build()
    loader.seek(12)
    engine.save_checkpoint(folder)
    expected = next(iter(loader))["input_ids"]
    corpora["early"].remove("part")
    engine, loader = build()
    engine.load_checkpoint(folder)
    assert torch.equal(next(iter(loader))["input_ids"], expected)


def test_a_source_whose_weight_has_ended_needs_no_files(tmp_path):
    run_processes(1, without_spent_files, tmp_path)
