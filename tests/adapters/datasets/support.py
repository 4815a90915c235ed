import csv
import io
import itertools
import json
import tarfile
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from samestep import Loader
from samestep.config.source import SourceConfig
from samestep.order.keys import key
from samestep.runtime.seeding import seed_generators
from samestep.sources.opening import open_data

FORMATS = {"parquet": "parquet", "jsonl": "json", "csv": "csv", "txt": "text"}


def write(path, rows, row_group_size=None):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=row_group_size)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    else:
        lines = (row["text"] if path.suffix == ".txt" else json.dumps(row, ensure_ascii=False) for row in rows)
        path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def write_tar(path, rows):
    """A WebDataset shard with one JSON file for each row, or with the files of a dict."""
    files = rows if isinstance(rows, dict) else {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)}
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def load(folder, suffix, **arguments):
    pattern = f"{folder}/*.{suffix}"
    return datasets.load_dataset(FORMATS[suffix], data_files=pattern, split="train", streaming=True, **arguments)


def configured(folder, suffix, **arguments):
    return SourceConfig(path=FORMATS[suffix], data_files=f"{folder}/*.{suffix}", **arguments)


def pieces(stream, unit, size, mark=None, first=0, pass_index=0):
    """Each piece's rows and mark, read as a loader does: seeded by the piece's number, and with marks as JSON."""
    reader = stream.read(unit, mark, size=size, pass_index=pass_index)
    for number in itertools.count(first):
        seed_generators(key(pass_index, unit, number))
        if (piece := next(reader, None)) is None:
            return
        rows = piece.rows if isinstance(piece.rows, list) and not stream.decodes else stream.to_rows(piece.rows)
        yield rows, json.loads(json.dumps(piece.mark))


def read_all(data, size=8, pass_index=0):
    stream = open_data(data)
    units = (pieces(stream, unit, size, pass_index=pass_index) for unit in range(stream.units))
    return [row for unit in units for rows, _ in unit for row in rows]


def loaded(data, **options):
    """The rows of a pass through a loader, in the order of the files."""
    with Loader(data, 1, shuffle=False, lanes=1, collate_fn=list, **options) as loader:
        return [row for (row,) in loader]


def check_marks(data, size=8, most=6):
    """A reader that starts at a mark gives the pieces that followed it."""
    stream = open_data(data)
    for unit in range(min(stream.units, most)):
        unbroken = list(pieces(stream, unit, size))
        for number in range(0, len(unbroken), len(unbroken) // most + 1):
            resumed = list(pieces(stream, unit, size, unbroken[number][1], number + 1))
            assert resumed == unbroken[number + 1 :]


def bag(rows):
    return Counter(repr(sorted(row.items())) for row in rows)
