"""Changing the data of a Trainer's run at a resume."""

from collections import Counter

import pytest

from samestep import ConfigError, StateError
from tests.cli.support import numbers, write_rows
from tests.transformers.jobs import ROWS, assert_continues, stream, table, train, trainer


def test_epochs_count_the_rows_that_a_revision_adds(tmp_path):
    def make(folder, **section):
        return trainer(tmp_path / folder, table(40), init={"samestep": section}, num_train_epochs=2)

    first = train(trainer(tmp_path / "a", table(), num_train_epochs=2))
    with pytest.raises(StateError, match='"revise_at": 30'):
        train(make("b"), tmp_path / "a/checkpoint-15")
    rest = train(made := make("b", revise_at=30), tmp_path / "a/checkpoint-15")
    assert Counter(first.samples[:30] + rest.samples) == Counter([*range(ROWS), *range(40)])
    assert (rest.logged("epoch")[-1], made.state.max_steps) == (2, 31)
    assert len(made.callback_handler.train_dataloader) == 20
    assert_continues(rest, train(make("c", revise_at=30), tmp_path / "b/checkpoint-20"), 5)


def test_the_files_of_a_config_can_change(tmp_path):
    section = numbers(tmp_path)
    first = train(trainer(tmp_path / "a", None, init={"samestep": section}, num_train_epochs=1)).samples[:10]
    (tmp_path / "b.jsonl").unlink()
    write_rows(tmp_path / "d.jsonl", ({"number": number, "labels": number} for number in range(50, 60)))
    left = {*range(7), *range(30, 60)} - set(first)
    made = trainer(tmp_path / "b", None, init={"samestep": section | {"revise_at": 10}}, num_train_epochs=1)
    rest = train(made, tmp_path / "a/checkpoint-5").samples
    assert set(rest[: len(left)]) == left and len(rest) - len(left) < 2


def test_afresh_at_step_applies_to_one_checkpoint(tmp_path):
    def make(folder):
        return trainer(tmp_path / folder, stream(), init={"samestep": {"afresh_at_step": 2}}, max_steps=6)

    train(trainer(tmp_path / "a", table(), max_steps=2))
    with pytest.raises(StateError, match='"afresh_at_step": 2'):
        train(trainer(tmp_path / "b", stream(), max_steps=6), tmp_path / "a/checkpoint-2")
    expected = train(make("b")).steps
    assert train(make("c"), tmp_path / "a/checkpoint-2").steps == expected[:4]
    assert train(make("d"), tmp_path / "c/checkpoint-4").steps == expected[2:4]


def test_a_sampler_of_trainers_cannot_be_revised(tmp_path):
    options = {"init": {"samestep": {"revise_at": 4}}, "train_sampling_strategy": "group_by_length"}
    with pytest.raises(ConfigError, match="revise_at needs an order that samestep owns"):
        train(trainer(tmp_path, table(), remove_unused_columns=False, **options))
