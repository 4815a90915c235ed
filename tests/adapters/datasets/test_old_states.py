"""States of format 1 go on with the same rows, also where the readers give other values than they did then.

old_states.json was written by running this file under commit 5e2401a. Never change what it holds.
"""

import itertools
import json
import random
import tempfile
from pathlib import Path

import datasets
import pytest

from samestep import Loader
from samestep.config.source import SourceConfig
from samestep.errors import StateError

RECORD = Path(__file__).with_name("old_states.json")
PARQUET = Path(__file__).parents[2] / "state" / "golden" / "part*.parquet"
FORMATS = {"plain.jsonl": "json", "untidy.jsonl": "json", "array.json": "json", "csv": "csv", "txt": "text"}
BEFORE = 37


def write_files(folder):
    """Files of several chunks, so that marks lie inside them."""
    for part, count in enumerate([70, 3, 40]):
        plain = [{"id": 100 * part + row, "text": "x" * 9000} for row in range(count)]
        untidy = [
            row | {"day": "2020-01-02", "score": n % 2 or 0.5, "meta": [{"a": 1}, {"b": "x"}][n % 2]}
            for n, row in enumerate(plain)
        ]
        cells = "".join(f"{row['id']},00{n}\n" + "NA,null\n" * (n % 9 == 1) for n, row in enumerate(plain))
        contents = {
            "plain.jsonl": "\n".join(map(json.dumps, plain)),
            "untidy.jsonl": "\n".join(map(json.dumps, untidy)),
            "array.json": json.dumps(untidy),
            "csv": f"id,code\n{cells}",
            "txt": "".join(f"{row['id']} {row['text']}\n\n" for row in plain),
        }
        for suffix, content in contents.items():
            (folder / f"{part}.{suffix}").write_text(content)


def name_of(row):
    return f"{row['id'] if 'id' in row else row['text'].split()[0]}{row.get('draw', '')}"


def draw(row):
    return {"draw": f"+{random.randrange(1000)}"}


STEPS = {
    "config": None,
    "script": lambda data: data,
    "filter and map": lambda data: data.filter(lambda row: not name_of(row).endswith("3")).map(draw),
    "batched map": lambda data: data.map(draw).map(dict, batched=True, batch_size=7),
    "shuffle and skip": lambda data: data.shuffle(seed=1, buffer_size=8).skip(5),
}
CASES = [f"{suffix}, {step}" for suffix in [*FORMATS, "parquet"] for step in STEPS]


def loader_for(case, folder):
    suffix, step = case.split(", ")
    path, files = FORMATS.get(suffix, "parquet"), str(PARQUET if suffix == "parquet" else folder / f"*.{suffix}")
    if step == "config":
        data = SourceConfig(path=path, data_files=files)
    else:
        data = STEPS[step](datasets.load_dataset(path, data_files=files, split="train", streaming=True))
    return Loader(data, 1, lanes=2, shuffle_buffer=8, collate_fn=lambda rows: name_of(rows[0]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


# A shuffle picks other rows before `datasets` 5.1.
@pytest.mark.parametrize("case", [pytest.param(c, marks=pytest.mark.newest) if "shuffle" in c else c for c in CASES])
def test_an_old_state_finishes_its_pass_in_the_same_order_and_then_gets_the_lost_rows(folder, case):
    record = json.loads(RECORD.read_text())[case]
    with loader_for(case, folder) as loader:
        loader.load_state_dict(record["state"])
        found, expected = list(loader), record["after"].split()
    assert found[: len(expected)] == expected
    lost = 14 if case.startswith("csv") and "skip" not in case else 0
    assert [name.partition("+")[0] for name in found[len(expected) :]] == ["None"] * lost


@pytest.mark.parametrize("case", ["plain.jsonl, config", "plain.jsonl, script", "txt, script"])
def test_an_old_state_refuses_changed_rows_where_the_values_are_read_as_before(tmp_path, case):
    write_files(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text().replace("xx", "yy"))
    with loader_for(case, tmp_path) as loader, pytest.raises(StateError, match="not those that the state was saved"):
        loader.load_state_dict(json.loads(RECORD.read_text())[case]["state"])
        list(loader)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name))
        lines = []
        for each in CASES:
            batches = iter(unbroken := loader_for(each, Path(name)))
            list(itertools.islice(batches, 11 if each.startswith("parquet") else BEFORE))
            lines.append(
                f"{json.dumps(each)}: {json.dumps({'state': unbroken.state_dict(), 'after': ' '.join(batches)})}"
            )
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
