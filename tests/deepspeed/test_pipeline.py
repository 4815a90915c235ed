"""`train_batch()` needs no iterator, and the stages that read nothing still save and follow the right position."""

from functools import partial

import pytest
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

from samestep import ConfigError
from tests.deepspeed import jobs
from tests.deepspeed.jobs import ROWS, WIDTH, Step, config, initialize, order, samples, unbroken_and_resumed
from tests.support.ranks import run_processes

RAMP = {"batch_size_schedule": {"0": 8, "16": 12, "52": 16}}
SIZES = [8, 8, 12, 12, 12, 16, 16, 16]


def pipeline(stages, kind=PipelineModule):
    layers = [nn.Embedding(ROWS, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(6)), nn.Linear(WIDTH, ROWS)]
    return kind(layers, num_stages=stages, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")


def train(engine, loader, until):
    steps, batches = [], []
    engine.set_batch_fn(lambda batch: batches.append(batch[0].tolist()) or batch)
    while engine.global_steps < until:
        loss = engine.train_batch().item()
        steps.append(Step(batches[:], loss))
        batches.clear()
    return steps


def build(stages, data, **more):
    return partial(initialize, config(RAMP, **more), data, partial(pipeline, stages))


def saved(folder):
    plain = unbroken_and_resumed(folder / "plain", build(3, jobs.Numbers()), loop=train)
    zero = unbroken_and_resumed(folder / "zero", build(3, jobs.NUMBERS, zero_optimization={"stage": 1}), loop=train)
    jobs.convert_to_universal(folder / "zero", "global_step5", "--inject_missing_state")
    return plain, zero


def resumed(folder):
    universal = {"zero_optimization": {"stage": 1}, "checkpoint": {"load_universal": True}}
    return jobs.resume(folder / "zero", build(2, jobs.NUMBERS, **universal), loop=train)


@pytest.mark.newest  # Under DeepSpeed 0.18 the samples agree, but the later losses do not.
def test_three_stages_resume_as_two_stages_on_two_data_parallel_ranks(tmp_path):
    first, middle, last = run_processes(3, saved, tmp_path)
    assert samples([first[0]]) == samples([last[0]]) == order(SIZES, jobs.Numbers())
    assert samples([first[1]]) == samples([last[1]]) == order(SIZES)
    assert samples([middle[0]]) == [[]] * 8
    ranks = run_processes(4, resumed, tmp_path)
    assert samples(ranks[:2]) == samples(ranks[2:]) == order(SIZES)[5:]
    assert jobs.losses(ranks) == pytest.approx(jobs.losses([first[1]])[5:], rel=1e-4)


def folded():
    from deepspeed.runtime.pipe.dualpipev import DualPipeVModule

    engine, loader = initialize(model=partial(pipeline, 2, DualPipeVModule))
    return train(engine, loader, 5)


@pytest.mark.newest
def test_dualpipev_reads_on_its_first_rank():
    first, second = run_processes(2, folded)
    assert samples([first]) == order([12] * 5)
    assert samples([second]) == [[]] * 5


def other_iterators():
    engine, loader = initialize(model=partial(pipeline, 1))
    foreign = [(torch.tensor([1, 2]), torch.tensor([1, 2]))] * 6
    engine.train_batch()
    engine.eval_batch(iter(foreign))
    engine.train_batch(iter(loader))
    assert loader.position == 24
    with pytest.raises(ConfigError, match="Step 3 trained without a batch from samestep's loader"):
        engine.train_batch(iter(foreign))

    engine, loader = initialize(data=[{"number": number} for number in range(ROWS)], model=partial(pipeline, 1))
    with pytest.raises(ConfigError, match=r"takes \(inputs, labels\).*'number'.*set_batch_fn"):
        engine.train_batch()


def test_train_batch_takes_only_the_plugins_loader_and_only_pairs():
    run_processes(1, other_iterators)
