"""A state of format 1 goes on in its order where a function under `with_format` gets values that have no one type.

old_formats.json was written by running this file under commit 5e2401a. Never change what it holds.
"""

import itertools
import json
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from samestep import Loader

RECORD = Path(__file__).with_name("old_formats.json")
VALUES = {
    "mixed.json": lambda n: [1, "a", "7"][n % 3],
    "mixed.jsonl": lambda n: [1, "a", "7"][n % 3],
    "uneven.jsonl": lambda n: [{"role": "é"} | ({"name": "7"} if n % 4 == 0 else {})],
    "unsigned.csv": lambda n: 2**64 - 1 - n,
}


def wanted_of(table):
    """It looks at the form of the values too, which was JSON text for some."""
    return table.filter(pa.array([(row["id"] + len(repr(row["value"]))) % 5 > 0 for row in table.to_pylist()]))


STEPS = {
    "numpy": lambda data: data.with_format("numpy").filter(lambda row: row["id"] % 5 or "7" in str(row["value"])),
    "arrow": lambda data: data.with_format("arrow").map(wanted_of, batched=True, batch_size=7).with_format(None),
}
CASES = [f"{name}, {step}" for name in VALUES for step in STEPS]
CASES.remove("mixed.json, arrow")  # That release could not read it.


def loader_for(case, folder):
    name, step = case.split(", ")
    for part in range(2):
        rows = [{"id": 100 * part + n, "value": VALUES[name](n)} for n in range(40)]
        texts = {
            "json": json.dumps(rows),
            "jsonl": "\n".join(map(json.dumps, rows)),
            "csv": "id,value\n" + "".join(f"{row['id']},{row['value']}\n" for row in rows),
        }
        (folder / f"{part}-{name}").write_text(texts[suffix := name.partition(".")[2]])
    pattern = str(folder / f"*-{name}")
    data = datasets.load_dataset(suffix.removesuffix("l"), data_files=pattern, split="train", streaming=True)
    return Loader(STEPS[step](data), 1, lanes=2, shuffle_buffer=16, collate_fn=lambda rows: int(rows[0]["id"]))


@pytest.mark.parametrize("case", CASES)
def test_an_old_state_finishes_its_pass_in_the_same_order(tmp_path, case):
    record = json.loads(RECORD.read_text())[case]
    with loader_for(case, tmp_path) as loader:
        loader.load_state_dict(record["state"])
        assert list(loader) == record["after"]


if __name__ == "__main__":
    lines = []
    with tempfile.TemporaryDirectory() as folder_name:
        for each in CASES:
            batches = iter(unbroken := loader_for(each, Path(folder_name)))
            list(itertools.islice(batches, 21))
            lines.append(f"{json.dumps(each)}: {json.dumps({'state': unbroken.state_dict(), 'after': list(batches)})}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
