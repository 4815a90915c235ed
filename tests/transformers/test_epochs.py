"""`num_train_epochs` on data that has to be counted. The oracle is a loader that was never counted."""

import math
import random

import pytest
from torch.utils.data import DataLoader

import samestep
from samestep import ConfigError
from samestep.transformers import Trainer
from tests.support.chat import tiny_model
from tests.support.corpora import Corpus
from tests.transformers.jobs import ROWS, arguments, assert_continues, stream, train, trainer
from tests.transformers.test_training import Plain

SMALL = {"lanes": 2, "shuffle_buffer": 4}
BATCH = {"per_device_train_batch_size": 3}


def uneven():
    return stream(40).filter(lambda _: random.random() < 0.5)


def job(folder, data, config=None, **options):
    return trainer(folder, data, init={"samestep": SMALL | (config or {})}, **BATCH | options)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("longer", [False, True])
def test_training_ends_with_the_last_pass_also_if_the_counted_one_has_another_size(tmp_path, longer, drop_last):
    def passes_of(seed):
        loader = samestep.Loader(uneven(), 1, seed=seed, **SMALL)
        return [[batch["number"].item() for batch in loader] for _ in range(3)]

    def make(folder):
        return job(folder, uneven(), num_train_epochs=2, seed=seed, dataloader_drop_last=drop_last)

    seed, passes = next(
        (seed, each)
        for seed in range(99)
        if (len((each := passes_of(seed))[1]) - len(each[0])) * (1 if longer else -1) > 6
    )
    steps = (math.floor if drop_last else math.ceil)((len(passes[0]) + len(passes[1])) / 3)
    unbroken = train(made := make(tmp_path / "a"))
    assert unbroken.samples == [number for each in passes for number in each][: steps * 3]
    assert made.state.max_steps == steps and unbroken.logged("epoch")[0] == 3 / len(passes[0])
    for step in 2, steps - 1, steps:
        resumed = train(make(tmp_path / "b"), tmp_path / f"a/checkpoint-{step}")
        assert_continues(unbroken, resumed, step)
        assert resumed.logged("learning_rate") == unbroken.logged("learning_rate")[step:]


def test_only_a_run_that_needs_the_count_and_lacks_it_reads_a_pass(tmp_path):
    def first_reads(folder, resume=None, **options):
        reads = []
        made = job(tmp_path / folder, stream(60).map(lambda row: reads.append(len(made.model.seen)) or row), **options)
        steps = train(made, resume and tmp_path / resume).steps
        return reads.count(0), len(steps)

    read, steps = first_reads("a", max_steps=2)
    assert read < 30 and steps == 2
    read, steps = first_reads("b", "a/checkpoint-2", num_train_epochs=0.5)
    assert read > 50 and steps == 8
    read, steps = first_reads("c", "b/checkpoint-4", num_train_epochs=0.5, per_device_train_batch_size=6)
    assert read < 30 and steps == 3


def test_epochs_from_before_the_data_was_started_afresh_still_count(tmp_path):
    options = {"num_train_epochs": 1.5, "per_device_train_batch_size": 11}
    unbroken = train(job(tmp_path / "a", stream(), **options))
    afresh = train(job(tmp_path / "b", stream(), ignore_data_skip=True, **options), tmp_path / "a/checkpoint-1")
    assert len(unbroken.samples) == 1.5 * ROWS and afresh.steps == unbroken.steps[:2]
    assert train(job(tmp_path / "c", stream(), **options), tmp_path / "b/checkpoint-2").steps == afresh.steps[1:]


def test_after_a_revision_the_schedule_and_the_end_are_those_of_the_new_data(tmp_path):
    corpus = Corpus(tmp_path, "jsonl")
    corpus.write("a", range(12))
    corpus.write("b", range(12, 24))

    def make(folder, **config):
        data = corpus.open().map(lambda row: {"number": row["id"], "labels": row["id"]})
        return job(tmp_path / folder, data, config, num_train_epochs=2)

    first = train(make("first")).samples[:12]
    corpus.remove("a")
    corpus.write("c", range(30, 36))
    rest = train(make("rest", revise_at=12), tmp_path / "first/checkpoint-4")
    present = [*range(12, 24), *range(30, 36)]
    left = [number for number in present if number not in first]
    assert sorted(rest.samples[: len(left) + 18]) == sorted(left + present)
    assert len(rest.steps) == math.ceil((len(left) + 18) / 3)
    assert rest.logged("learning_rate")[-1] == pytest.approx(0.05 / (4 + len(rest.steps)))


def test_a_finished_loader_and_packed_rows_are_counted_too(tmp_path):
    prepared = samestep.prepare(DataLoader(Plain(), 2))
    assert train(trainer(tmp_path, prepared, num_train_epochs=2)).samples == [*range(ROWS)] * 2
    rows = [{"input_ids": [number + 1] * 3} for number in range(7)]  # Two passes are 10.5 samples.
    args = arguments(tmp_path, num_train_epochs=2, per_device_train_batch_size=1, save_strategy="no")
    assert Trainer(tiny_model(20), args, train_dataset=rows, samestep={"pack": {"seq_length": 4}}).train()[0] == 11


def test_data_that_cannot_be_counted_needs_max_steps(tmp_path):
    sharded = samestep.prepare(DataLoader(Plain(), 2), already_sharded=True)
    for data in samestep.mix({"a": (stream(), 1), "b": (stream(), 1)}), sharded:
        with pytest.raises(ConfigError, match="et max_steps"):
            train(trainer(tmp_path, data))
