"""A transform of a few lines works on every kind of source, with no other change."""

import random

import pyarrow.compute as pc
import pytest

from samestep import DataError, Loader, StateError
from samestep.transforms.transform import BadRow, Transform, Transformed
from tests.support.data import Files, Job, document, parquet_stream, samples_of

ROWS = [document(n) for n in range(40)]


class Without(Transform):
    keeps_columns = True

    def __init__(self, number):
        self.number = number

    def identity(self):
        return {"without": self.number}

    def apply(self, rows):
        if isinstance(rows, list):
            return [row for row in rows if row["id"] != self.number]
        return rows.filter(pc.field("id") != self.number)


class Trip:
    def __iter__(self):
        return iter(ROWS)


SOURCES = {
    "list": lambda folder: ROWS,
    "iterable": lambda folder: Trip(),
    "parquet": lambda folder: parquet_stream(folder, [25, 0, 15]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_stacked_transforms_give_each_row_once_and_resume_on_other_ranks(tmp_path, name):
    data = Transformed(Transformed(SOURCES[name](tmp_path), Without(3)), Without(30))
    first, state = Job(2, 3).run(data, 3, shuffle_buffer=8)
    rest, _ = Job(4, 1).run(data, 5, state, shuffle_buffer=8)
    assert sorted(first + rest) == sorted(set(range(40)) - {3, 30})


@pytest.mark.parametrize("numbers", [(4, 30), (3, 31), (3,)])
def test_a_state_is_refused_if_any_of_its_transforms_has_changed(numbers):
    def loader(numbers):
        data = ROWS
        for number in numbers:
            data = Transformed(data, Without(number))
        return Loader(data, 2)

    with pytest.raises(StateError, match="without"):
        loader(numbers).load_state_dict(loader((3, 30)).state_dict())


class Noise(Without):
    pure = False

    def apply(self, rows):
        return [{"id": row["id"] + random.random()} for row in rows]


def test_a_transform_that_draws_is_seeded_and_leaves_the_generators_alone():
    before = random.getstate()
    runs = [[samples_of(batch) for batch in Loader(Transformed(ROWS, Noise(0)), 4)] for _ in range(2)]
    assert runs[0] == runs[1]
    assert random.getstate() == before


class Rejects(Without):
    def apply(self, rows):
        for number, row in enumerate(rows):
            if row["id"] == self.number:
                raise BadRow(number, "is torn.", damaged=True)
        return rows


def test_a_bad_row_is_named_and_the_rows_before_it_are_kept():
    data = Transformed(Files([10, 10]), Rejects(17))
    with pytest.raises(DataError, match="A row of file-1 is torn"):
        list(Loader(data, 1))
    assert sorted(int(batch["id"]) for batch in Loader(data, 1, skip_bad_units=True)) == list(range(17))
