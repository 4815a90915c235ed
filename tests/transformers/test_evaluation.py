import numpy as np
import pytest
import transformers

from samestep import ConfigError, Loader
from samestep.transformers import Trainer, TrainerMixin
from tests.transformers.jobs import ROWS, arguments, assert_continues, stream, table, train, trainer
from tests.transformers.test_packed import model_of


def predictions(folder, data, **options):
    """The rows that `predict` returns, and those that `evaluate` hands to `compute_metrics`."""
    evaluated = []

    def metrics(result, compute_result=True):
        evaluated.extend(np.asarray(result.predictions).tolist())
        return {"rows": len(evaluated)} if compute_result else None

    made = trainer(folder, None, init={"compute_metrics": metrics}, **{"per_device_eval_batch_size": 8} | options)
    assert made.evaluate(data)["eval_rows"] == len(evaluated)
    made.compute_metrics = None
    assert made.evaluation_loop(made.get_eval_dataloader(data), "Evaluation").num_samples == len(evaluated)
    return made.predict(data).predictions.tolist(), evaluated


class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
    def __init__(self, args, **more):
        args.__dict__.update(predict_with_generate=False, generation_config=None)
        args.__dict__.update(generation_max_length=None, generation_num_beams=None)
        super().__init__(args=args, **more)


class OwnLoader(Trainer):
    def get_eval_dataloader(self, rows):
        loader = Loader(rows.select_columns(["number", "labels"]), 8, shuffle=False, drop_last=False)
        return self.accelerator.prepare(loader)


CASES = [
    (table, ROWS, {"cls": Seq2Seq}),
    (table, ROWS, {"cls": OwnLoader}),
    (table, ROWS, {}),
    (stream, ROWS, {}),
    (stream, 24, {"batch_eval_metrics": True}),
    (stream, 3, {"gradient_accumulation_steps": 4}),
    (table, ROWS, {"batch_eval_metrics": True, "dataloader_drop_last": True}),
    (table, ROWS, {"train_sampling_strategy": "group_by_length"}),
]


@pytest.mark.parametrize(("data", "rows", "options"), CASES)
def test_each_row_comes_once_and_in_order(tmp_path, data, rows, options):
    assert predictions(tmp_path, data(rows), **options) == (list(range(rows)),) * 2


def losses(folder, cls=Trainer):
    """On three ranks these end with less than a batch, with a batch and a part, and with whole batches."""
    rows = [{"input_ids": [n, 1, n, 2], "labels": [n, 1, *([n, 2] if n % 3 else [-100] * 2)]} for n in range(ROWS)]
    made = cls(model_of("llama"), arguments(folder, per_device_eval_batch_size=4))
    results = [made.evaluate(rows[:count])["eval_loss"] for count in (3, 18, 20)]
    return [*results, trainer(folder, None, cls=cls, per_device_eval_batch_size=4).evaluate(stream())["eval_loss"]]


def test_the_loss_equals_a_stock_trainers(tmp_path):
    assert losses(tmp_path) == losses(tmp_path, transformers.Trainer)


def test_evaluating_between_steps_changes_neither_samples_nor_dropout(tmp_path):
    def make():
        init = {"eval_dataset": {"a": table(5), "b": stream(7)}}
        return trainer(tmp_path, stream(), init=init, max_steps=14, eval_strategy="epoch")

    plain, made = train(trainer(tmp_path, stream(), max_steps=14)), make()
    assert_continues(plain, train(made), 0)
    assert [entry["step"] for entry in made.state.log_history if "eval_b_loss" in entry] == [11, 14]
    assert_continues(plain, train(make(), tmp_path / "checkpoint-11"), 11)


def test_a_loader_can_be_evaluated_again_and_again_if_it_ends_with_its_last_row(tmp_path):
    loader = Loader(stream(), 1, shuffle=False, lanes=1, drop_last=False)
    assert predictions(tmp_path, loader) == (list(range(ROWS)),) * 2
    for options in {"repeat": True, "drop_last": False}, {"drop_last": True}:
        with pytest.raises(ConfigError, match="that ends"):
            predictions(tmp_path, Loader(table(), 1, **options))
