"""Picking, batching, digesting and pickling rows give the same for tables as for lists."""

import pickle
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from samestep.rows.collate import collate
from samestep.rows.digest import digest
from samestep.rows.nested import map_tensors
from samestep.rows.tables import concat, take
from samestep.rows.wire import dumps

numbers = st.integers(-(2**31), 2**31 - 1)
row = st.fixed_dictionaries(
    {
        "n": numbers,
        "maybe": st.none() | numbers,
        "flag": st.booleans(),
        "text": st.text(max_size=4),
        "ragged": st.integers(0, 200).map(lambda n: list(range(n))),
        "pair": st.lists(numbers, min_size=2, max_size=2),
        "nested": st.fixed_dictionaries({"x": st.floats(0, 1), "words": st.lists(st.text(max_size=2), max_size=2)}),
    }
)


@given(st.lists(row, min_size=2, max_size=8), st.data())
def test_a_table_behaves_as_its_rows(rows, data):
    table = concat([pa.Table.from_pylist(rows[:1]), pa.Table.from_pylist(rows)]).slice(1)
    indices = np.array(data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=6)))
    assert take(table, indices).to_pylist() == take(rows, indices)
    assert digest(table) == digest(rows)
    described = [map_tensors(collate(each), lambda t: (t.dtype, t.tolist())) for each in (table, rows)]
    assert described[0] == described[1]


def test_columns_become_tensors_where_they_can():
    batch = collate([{"a": [1, 2], "b": [1], "c": "x", "d": None}, {"a": [3, 4], "b": [2, 3], "c": "y", "d": 1}])
    assert (batch["a"].dtype, batch["a"].tolist()) == (torch.int64, [[1, 2], [3, 4]])
    assert [tensor.tolist() for tensor in batch["b"]] == [[1], [2, 3]]
    assert (batch["c"], batch["d"]) == (["x", "y"], [None, 1])


@dataclass
class Example:
    value: int


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: (str(n), 1),
        lambda n: [n, "mixed"],
        lambda n: {"x": torch.full((2, 2), n, dtype=torch.bfloat16)},
        lambda n: {"x": torch.tensor(n)},
        lambda n: np.full((2, 3), n),
        lambda n: Image.new("L", (2, 2), n),
        lambda n: {"a", str(n)},
        lambda n: 2**70 + n,
        lambda n: f"\ud800{n}",
        Example,
    ],
)
def test_a_digest_follows_the_values_of_any_row(make):
    assert digest([make(1), make(2)]) == digest([make(1), make(2)]) != digest([make(1), make(3)])


def test_a_digest_does_not_depend_on_the_container():
    tables = [
        pa.table({"x": pa.array([[1, 2]], kind)}) for kind in (pa.large_list(pa.int16()), pa.list_(pa.int64(), 2))
    ]
    lists = [[{"x": convert([1, 2])}] for convert in (list, np.array, torch.tensor)]
    assert len(set(map(digest, tables + lists))) == 1


@pytest.mark.parametrize(
    "view", [torch.arange(10**5)[:2], torch.arange(10**5).bfloat16()[:2], pa.table({"x": range(10**5)})[:2]]
)
def test_a_view_is_sent_without_what_it_was_cut_from(view):
    assert len(dumps(view)) < 2000
    assert str(pickle.loads(dumps(view))) == str(view)
