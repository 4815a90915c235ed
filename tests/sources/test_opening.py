"""What a loader takes as its data, and what it refuses."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from samestep import ConfigError, DataError, Loader

ROWS = [{"id": n, "x": [n, n + 1], "ragged": [n] * (n % 3), "score": n / 3, "text": f"t{n}"} for n in range(12)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.concat_tables([pa.Table.from_pylist(ROWS[:5]), pa.Table.from_pylist(ROWS[5:])]),
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(11, -1, -1)),
        lambda: datasets.Dataset.from_list(ROWS).with_transform(lambda batch: batch),
    ],
)
def test_tables_give_the_batches_and_rows_of_a_list(make):
    for batch, expected in zip(Loader(make(), 4), Loader(ROWS, 4), strict=True):
        assert batch.pop("text") == expected.pop("text")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert list(Loader(make(), 4, collate_fn=list)) == list(Loader(ROWS, 4, collate_fn=list))


@pytest.mark.parametrize("form", ["torch", "numpy"])
def test_a_datasets_format_holds_for_rows_and_batches(form):
    data = datasets.Dataset.from_list(ROWS).with_format(form, columns=["x", "score", "ragged"])
    torch.testing.assert_close(next(iter(Loader(data, 4, shuffle=False, collate_fn=list))), [data[i] for i in range(4)])
    batch = next(iter(Loader(data, 4)))
    assert (set(batch), batch["score"].dtype) == ({"x", "score", "ragged"}, torch.float32)


def test_arrays_and_tensor_datasets_give_tensors():
    values = np.arange(12, dtype=np.int32).reshape(6, 2)
    assert [batch.tolist() for batch in Loader(values, 3, shuffle=False)] == [values[:3].tolist(), values[3:].tolist()]
    inputs, labels = next(iter(Loader(TensorDataset(torch.tensor(values), torch.arange(6)), 3)))
    assert inputs[:, 0].tolist() == (labels * 2).tolist()


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        ("train.jsonl", "load_dataset"),
        ((n for n in range(3)), "only once"),
        ({"train": [1], "test": [2]}, "Pick one of its entries"),
        (DataLoader([1]), "samestep.prepare"),
        ({1, 2}, "sorted list"),
        (None, "__iter__"),
    ],
)
def test_unusable_data_is_refused_with_a_remedy(data, remedy):
    with pytest.raises(ConfigError, match=remedy):
        Loader(data, 1)


def test_an_iterable_that_does_not_start_again_gives_one_whole_epoch():
    class Wrapper:
        rows = iter(range(100))

        def __iter__(self):
            return self.rows

    loader = Loader(Wrapper(), 2, collate_fn=list)
    assert sorted(row for batch in loader for row in batch) == list(range(100))
    with pytest.raises(DataError, match="Pass 1 over 'data' is empty"):
        list(loader)
