"""A state of format 1 finishes its pass with the same rows, also where a filter looks at values that have changed.

old_values.json was written by running this file under commit 5e2401a. Never change what it holds.
"""

import itertools
import json
import math
import tempfile
from pathlib import Path

import datasets
import pytest

from samestep import Loader
from samestep.errors import StateError

RECORD = Path(__file__).with_name("old_values.json")


def write_files(folder):
    for part, count in enumerate([60, 45]):
        rows = [
            {
                "id": 100 * part + n,
                "note": math.nan if n % 7 == 3 else "words",
                "day": "2020-01-02",
                "score": 1 if n % 5 else 0.5,
                "meta": {"a": 1 if n % 3 else 0.5},
            }
            for n in range(count)
        ]
        cells = (f"{row['id']},{'N/A' if n % 7 == 3 else 'words'},00{n % 4}\n" for n, row in enumerate(rows))
        (folder / f"{part}.csv").write_text("id,note,code\n" + "".join(cells))
        (folder / f"{part}.json").write_text(json.dumps(rows))
        tidy = [row | {"note": "words"} for row in rows]  # `datasets` looks at the first file.
        (folder / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows if part else tidy)))


def is_wanted(row):
    if "code" in row:
        return bool(row["note"]) and row["code"] != 1
    return bool(row["note"]) and (row["id"] % 4 > 0 or isinstance(row["day"], str))


def wanted_of(batch):
    rows = (dict(zip(batch, values, strict=True)) for values in zip(*dict(batch).values(), strict=True))
    kept = list(filter(is_wanted, rows))
    return {name: [row[name] for row in kept] for name in batch}


STEPS = {
    "filter": lambda data: data.filter(is_wanted),
    "batched map": lambda data: data.map(wanted_of, batched=True, batch_size=7),
    "joined": lambda data: datasets.concatenate_datasets([data.map(dict)]).filter(is_wanted),
}
CASES = [f"{suffix}, {step}" for suffix in ("csv", "json", "jsonl") for step in STEPS]


def loader_for(case, folder):
    suffix, step = case.split(", ")
    data = datasets.load_dataset(
        suffix.removesuffix("l"), data_files=str(folder / f"*.{suffix}"), split="train", streaming=True
    )
    return Loader(STEPS[step](data), 1, lanes=2, shuffle_buffer=16, collate_fn=lambda rows: rows[0])


@pytest.mark.parametrize("case", CASES)
def test_an_old_state_finishes_its_pass_with_the_same_rows_and_the_next_has_the_exact_values(tmp_path, case):
    write_files(tmp_path)
    record = json.loads(RECORD.read_text())[case]
    with loader_for(case, tmp_path) as loader:
        loader.load_state_dict(record["state"])
        assert [row["id"] for row in loader] == record["after"]
        rows = list(loader)
    assert len(rows) == 105
    assert {row.get("code") or row["day"] for row in rows} <= {"000", "001", "002", "003", "2020-01-02"}


@pytest.mark.parametrize("case", ["csv, filter", "json, filter", "jsonl, batched map"])
def test_an_old_state_is_refused_if_its_open_round_has_other_rows(tmp_path, case):
    write_files(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text().replace("words", "other"))
    with loader_for(case, tmp_path) as loader, pytest.raises(StateError, match="not those that the state was saved"):
        loader.load_state_dict(json.loads(RECORD.read_text())[case]["state"])
        list(loader)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name))
        lines = []
        for each in CASES:
            batches = iter(unbroken := loader_for(each, Path(name)))
            list(itertools.islice(batches, 21))
            record = {"state": unbroken.state_dict(), "after": [row["id"] for row in batches]}
            lines.append(f"{json.dumps(each)}: {json.dumps(record)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
