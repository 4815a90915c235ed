import pytest
import torch
from transformers import default_data_collator

from samestep import DataError
from samestep.rows.collate import AfterCollate
from tests.transformers.jobs import stream, table, trainer


@pytest.mark.parametrize(
    ("make", "by_columns"),
    [
        (table, True),
        (stream, True),
        (lambda: table().map(lambda row: {"number": [row["number"]] * 3}).with_format("torch"), True),
        (lambda: table().rename_column("labels", "label"), False),
        (lambda: stream().map(lambda row: {"number": row["number"] / 2}), False),
    ],
)
def test_batches_are_those_of_the_default_collator(tmp_path, make, by_columns):
    ours = trainer(tmp_path, make(), max_steps=1).get_train_dataloader()
    init = {"data_collator": lambda rows: default_data_collator(rows)}
    stock = trainer(tmp_path, make(), max_steps=1, init=init).get_train_dataloader()
    assert isinstance(ours.collate_fn, AfterCollate) == by_columns
    torch.testing.assert_close(list(ours), list(stock), rtol=0, atol=0)


def test_unequal_lengths_ask_for_a_collator(tmp_path):
    data = table().map(lambda row: {"number": [1] * row["number"]})
    with pytest.raises(DataError, match="Pass a data_collator"):
        next(iter(trainer(tmp_path, data).get_train_dataloader()))
