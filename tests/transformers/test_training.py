"""One process. The oracle is an unbroken run, the data itself, or a stock Trainer."""

import json
import random
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import samestep
from samestep import ConfigError, StateError
from samestep.config.model import Config
from samestep.transformers import Trainer, TrainerMixin
from samestep.transformers.saved import read_state
from tests.transformers.jobs import ROWS, assert_continues, stream, table, train, trainer

ALL = list(range(ROWS))


class Plain(IterableDataset):
    def __iter__(self):
        return ({"number": number, "labels": number} for number in range(ROWS))


class SizedPlain(Plain):
    def __len__(self):
        return ROWS


class Hook(transformers.TrainerCallback):
    def __init__(self, **events):
        for name, action in events.items():
            setattr(self, name, lambda args, state, control, action=action, **more: action(state, more) and None)


def passes(run):
    return [run.samples[at : at + ROWS] for at in range(0, len(run.samples) - ROWS + 1, ROWS)]


@pytest.mark.parametrize("data", [stream, lambda: stream().shuffle(seed=1), Plain, table])
def test_a_resume_at_any_step_equals_a_run_in_which_the_data_runs_out_thrice(tmp_path, data):
    options = {"max_steps": 12, "gradient_accumulation_steps": 3}
    unbroken = train(trainer(tmp_path / "a", data(), **options))
    assert [sorted(each) for each in passes(unbroken)] == [ALL] * 3
    assert len({tuple(each) for each in passes(unbroken)}) == 3
    for step in range(1, 13):
        resumed = train(trainer(tmp_path / "b", data(), **options), tmp_path / f"a/checkpoint-{step}")
        assert_continues(unbroken, resumed, step)


def test_a_resume_does_not_read_earlier_passes_again(tmp_path):
    def counted():
        return stream().map(lambda row: reads.append(row["number"]) or row)

    reads = []
    options = {"max_steps": 41, "save_steps": 40, "per_device_train_batch_size": 11}
    train(trainer(tmp_path, counted(), **options))
    reads.clear()
    assert len(train(trainer(tmp_path, counted(), **options), tmp_path / "checkpoint-40").steps) == 1
    assert len(reads) <= 4 * ROWS  # Twenty passes lie before it.


@pytest.mark.parametrize("data", [stream, table])
def test_batch_1_times_4_resumes_as_4_times_1(tmp_path, data):
    unbroken = train(
        trainer(tmp_path, data(), max_steps=9, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    )
    resumed = train(trainer(tmp_path, data(), max_steps=9, per_device_train_batch_size=4), tmp_path / "checkpoint-3")
    assert_continues(unbroken, resumed, 3, same_losses=False)


@pytest.mark.parametrize("data", [table, SizedPlain])
def test_num_train_epochs_trains_on_every_row_and_epoch_events_come_at_pass_ends(tmp_path, data):
    def make(folder):
        return trainer(folder, data(), num_train_epochs=3, per_device_train_batch_size=4, save_strategy="epoch")

    unbroken = train(made := make(tmp_path / "a"))
    assert [sorted(each) for each in passes(unbroken)] == [ALL] * 3
    assert unbroken.logged("epoch") == pytest.approx([step * 4 / ROWS for step in range(1, 18)])
    assert made.state.num_train_epochs == 3
    assert {path.name for path in (tmp_path / "a").iterdir()} == {f"checkpoint-{step}" for step in (6, 11, 17)}
    assert_continues(unbroken, train(make(tmp_path / "b"), tmp_path / "a/checkpoint-11"), 11)
    assert train(make(tmp_path / "a"), True).steps == []


def test_epochs_stay_right_when_the_batch_size_changes_and_drop_last_rounds_down(tmp_path):
    unbroken = train(trainer(tmp_path / "a", table(), num_train_epochs=2))
    resumed = trainer(tmp_path / "b", table(), num_train_epochs=2, per_device_train_batch_size=6)
    assert train(resumed, tmp_path / "a/checkpoint-4").samples == unbroken.samples[8:]
    short = trainer(
        tmp_path / "c", table(), num_train_epochs=1, per_device_train_batch_size=4, dataloader_drop_last=True
    )
    assert train(short).samples == unbroken.samples[:20]


def test_a_stream_logs_its_true_epoch_and_the_loaders_figures(tmp_path):
    ends = []
    init = {"callbacks": [Hook(on_epoch_end=lambda state, _: ends.append(state.global_step))]}
    run = train(trainer(tmp_path, stream(), max_steps=14, per_device_train_batch_size=4, init=init))
    assert run.logged("epoch") == pytest.approx([step * 4 / ROWS for step in range(1, 15)])
    assert ends == [6, 11, 14]
    assert run.logged("samestep/position") == run.logged("samestep/data/samples") == list(range(4, 57, 4))
    assert run.logs[-1]["samestep/wait_seconds"] > 0


def test_ignore_data_skip_starts_any_data_afresh_and_its_checkpoints_resume(tmp_path):
    train(trainer(tmp_path / "a", table(), max_steps=3))
    fresh = train(trainer(tmp_path / "b", stream(), max_steps=5))
    with pytest.raises(StateError, match="other"):
        train(trainer(tmp_path / "c", stream(), max_steps=8), tmp_path / "a/checkpoint-3")
    ignoring = trainer(tmp_path / "c", stream(), max_steps=8, ignore_data_skip=True)
    assert train(ignoring, tmp_path / "a/checkpoint-3").steps == fresh.steps
    assert train(trainer(tmp_path / "d", stream(), max_steps=8), tmp_path / "c/checkpoint-5").steps == fresh.steps[2:]


def test_a_stock_trainers_checkpoint_needs_a_start_position(tmp_path):
    options = {"max_steps": 6, "train_sampling_strategy": "sequential"}
    stock = train(trainer(tmp_path / "a", table(), cls=transformers.Trainer, **options))
    with pytest.raises(StateError, match=r"no data state for its step 2.*start_position.*afresh_at_step"):
        train(trainer(tmp_path / "b", table(), **options), tmp_path / "a/checkpoint-2")
    told = trainer(tmp_path / "b", table(), init={"samestep": {"start_position": 4}}, **options)
    assert_continues(stock, train(told, tmp_path / "a/checkpoint-2"), 2)

    # A stock Trainer resumes ours, and copies the state of that step into its later checkpoints.
    again = train(trainer(tmp_path / "c", table(), cls=transformers.Trainer, **options), tmp_path / "b/checkpoint-3")
    assert again.steps == stock.steps[3:]
    assert read_state(tmp_path / "c") is None
    with pytest.raises(StateError, match="no data state for its step 5"):
        train(trainer(tmp_path / "d", table(), **options), tmp_path / "c/checkpoint-5")


def test_a_checkpoint_taken_on_sigterm_in_the_middle_of_a_step_loses_nothing(tmp_path):
    def signal_once(state, _):
        jit.is_checkpoint_requested = state.global_step == 3

    options = {"max_steps": 6, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    unbroken = train(trainer(tmp_path, stream(), **options))
    made = trainer(
        tmp_path,
        stream(),
        enable_jit_checkpoint=True,
        init={"callbacks": [Hook(on_substep_end=signal_once)]},
        **options,
    )
    (jit,) = (each.jit_manager for each in made.callback_handler.callbacks if hasattr(each, "jit_manager"))
    train(made)
    assert train(trainer(tmp_path, stream(), **options), True).steps == unbroken.steps[3:]


def test_a_callback_sees_the_data_set_and_the_length_that_a_stock_trainer_shows(tmp_path):
    def look(_, more):
        seen.append((len(more["train_dataloader"]), len(more["train_dataloader"].dataset)))

    seen, options = [], {"max_steps": 1, "per_device_train_batch_size": 4, "save_strategy": "no"}
    for cls in Trainer, transformers.Trainer:
        train(trainer(tmp_path, table(), cls=cls, init={"callbacks": [Hook(on_train_begin=look)]}, **options))
    assert seen == [(6, ROWS)] * 2


def test_callback_states_are_restored_without_a_warning(tmp_path, monkeypatch):
    unbroken = train(trainer(tmp_path, table(), max_steps=13))
    monkeypatch.setattr(transformers.trainer.logger, "warning", pytest.fail)
    made = trainer(tmp_path, table(), max_steps=13, restore_callback_states_from_checkpoint=True)
    assert_continues(unbroken, train(made, tmp_path / "checkpoint-11"), 11)


def test_seeds_and_options_come_from_the_config_then_from_the_arguments(tmp_path):
    def order(config=None, data=table, **options):
        made = trainer(tmp_path, data(), init={"samestep": config}, **options)
        return [number for batch in made.get_train_dataloader() for number in batch["number"].tolist()]

    (tmp_path / "config.json").write_text(json.dumps({"samestep": {"seed": 5}}))
    five = [row["number"] for rows in samestep.Loader(table(), 2, seed=5, collate_fn=list) for row in rows]
    assert five == order(seed=5) == order(seed=1, data_seed=5) == order({"seed": 5}, data_seed=1) != order(seed=1)
    assert five == order(Config(seed=5)) == order(tmp_path / "config.json") == order(str(tmp_path / "config.json"))
    assert order(train_sampling_strategy="sequential") == ALL
    assert order(data=stream, max_steps=1, train_sampling_strategy="sequential") == ALL


@pytest.mark.parametrize("data", [table, stream])
def test_the_collator_gets_the_columns_that_a_stock_trainer_gives_it(tmp_path, data):
    def first_batch(cls, remove):
        init = {"data_collator": lambda rows: {"rows": [torch.tensor([len(row) for row in rows])]}}
        made = trainer(tmp_path, data(), cls=cls, init=init, max_steps=1, remove_unused_columns=remove)
        return next(iter(made.get_train_dataloader()))["rows"][0].tolist()

    assert first_batch(Trainer, True) == first_batch(transformers.Trainer, True) == [2, 2]
    assert first_batch(Trainer, False) == first_batch(transformers.Trainer, False) == [4, 4]


def noisy(rows):
    number = torch.tensor([row["number"] + 30 * random.getrandbits(1) for row in rows])
    return {"number": number, "labels": number}


def in_worker(rows):
    assert get_worker_info().num_workers == 2
    return noisy(rows)


def test_a_random_collator_draws_the_same_after_a_resume_in_workers(tmp_path):
    unbroken = train(trainer(tmp_path, table(), max_steps=14, init={"data_collator": noisy}))
    resumed = trainer(tmp_path, table(), max_steps=14, dataloader_num_workers=2, init={"data_collator": in_worker})
    assert_continues(unbroken, train(resumed, tmp_path / "checkpoint-5"), 5)


class Backwards(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return ALL[::-1]


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset.select_columns(["number", "labels"])
        return self.accelerator.prepare(DataLoader(rows, 2, sampler=ALL[::-1], collate_fn=self.data_collator))


class OwnSamestepLoader(Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset.select_columns(["number", "labels"]).select(ALL[::-1])
        return self.accelerator.prepare(samestep.Loader(rows, 2, shuffle=False))


@pytest.mark.parametrize(
    "bases",
    [
        (TrainerMixin, Backwards),
        (Backwards, Trainer),
        (TrainerMixin, OwnLoader),
        (OwnLoader, Trainer),
        (OwnSamestepLoader,),
    ],
)
def test_a_subclasses_own_sampler_or_loader_is_kept_and_resumes(tmp_path, bases):
    options = {"cls": type("Mine", bases, {}), "num_train_epochs": 2, "gradient_accumulation_steps": 2}
    unbroken = train(trainer(tmp_path, table(), **options))
    assert unbroken.samples == ALL[::-1] * 2
    assert unbroken.logged("epoch") == pytest.approx([step * 4 / ROWS for step in range(1, 12)])
    assert_continues(unbroken, train(trainer(tmp_path, table(), **options), tmp_path / "checkpoint-7"), 7)


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_trainers_samplers_by_length_are_used_and_resume(tmp_path, strategy):
    options = {"num_train_epochs": 2, "train_sampling_strategy": strategy}
    unbroken = train(trainer(tmp_path, table(), **options))
    assert [sorted(each) for each in passes(unbroken)] == [ALL] * 2
    assert read_state(tmp_path)["kind"] == "prepare"
    if strategy == "group_by_length":
        assert [table()[number]["length"] for number in unbroken.steps[0]].count(5)
    assert_continues(unbroken, train(trainer(tmp_path, table(), **options), tmp_path / "checkpoint-14"), 14)


def test_a_finished_loader_can_be_the_data_and_each_train_call_starts_afresh(tmp_path):
    made = trainer(tmp_path, samestep.Loader(table(), 1, seed=5), max_steps=13)
    assert train(made).steps == train(made).steps == train(trainer(tmp_path, table(), max_steps=13, seed=5)).steps


def test_a_mix_resumes_and_logs_each_source(tmp_path):
    def make():
        return trainer(tmp_path, samestep.mix({"a": (stream(), 3), "b": (table(3), 1)}), max_steps=10)

    unbroken = train(make())
    assert (unbroken.logs[-1]["samestep/a/samples"], unbroken.logs[-1]["samestep/b/samples"]) == (15, 5)
    assert_continues(unbroken, train(make(), tmp_path / "checkpoint-3"), 3)


def test_a_retry_with_a_smaller_batch_starts_from_the_same_sample(tmp_path):
    class Tight(Trainer):
        def training_step(self, model, inputs, *args):
            if len(inputs["number"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    unbroken = train(trainer(tmp_path, stream(), max_steps=8))
    made = trainer(
        tmp_path / "b", stream(), cls=Tight, max_steps=4, per_device_train_batch_size=4, auto_find_batch_size=True
    )
    assert train(made).samples == unbroken.samples[:12]


def test_what_cannot_be_made_right_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'seed'"):
        trainer(tmp_path, table(), init={"samestep": {"sed": 1}})
    with pytest.raises(ConfigError, match="batch_size_schedule"):
        trainer(tmp_path, table(), init={"samestep": {"batch_size_schedule": {"0": 2}}})
    peek = Hook(on_train_begin=lambda _, more: next(iter(more["train_dataloader"])))
    with pytest.raises(ConfigError, match="callback must not iterate"):
        train(trainer(tmp_path, table(), init={"callbacks": [peek]}))


def test_read_state_finds_the_latest_checkpoint_without_transformers(tmp_path):
    assert read_state(tmp_path) is read_state(tmp_path / "absent") is None
    train(trainer(tmp_path, table(), max_steps=10))
    assert [read_state(folder)["position"] for folder in (tmp_path, tmp_path / "checkpoint-9")] == [20, 18]
    script = f"import sys, samestep.transformers.saved as s; assert s.read_state({str(tmp_path)!r}); "
    subprocess.run([sys.executable, "-c", script + "assert 'transformers' not in sys.modules"], check=True)

    file = tmp_path / "checkpoint-10/trainer_state.json"
    text = file.read_text()
    for damaged in text[:100], "[]", '{"global_step": 1e999}', text.replace('"epochs"', '"eons"'), "[" * 10**5:
        file.write_text(damaged)
        with pytest.raises(StateError, match="damaged"):
            read_state(tmp_path)


def test_a_subclass_with_a_loop_of_its_own_cannot_resume(tmp_path):
    class OwnLoop(Trainer):
        _inner_training_loop = transformers.Trainer._inner_training_loop

    train(trainer(tmp_path, table(), cls=OwnLoop, max_steps=2))
    with pytest.raises(ConfigError, match="OwnLoop replaces Trainer's training loop"):
        train(trainer(tmp_path, table(), cls=OwnLoop, max_steps=2), tmp_path / "checkpoint-1")
