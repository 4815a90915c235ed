"""A corpus that a test can change between two jobs, and an audit of what they train on."""

import gzip
import json
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import load_dataset

from tests.support.data import Files, document

SCHEMA = pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int32()), "text": pa.string()})
KINDS = ("memory", "list", "jsonl", "jsonl.gz", "parquet")


class NamedFiles(Files):
    def __init__(self, files):
        super().__init__([])
        self.names, self.units = sorted(files), len(files)
        self.content = [list(map(document, files[name])) for name in self.names]

    def unit_name(self, unit):
        return self.names[unit]


@dataclass
class Corpus:
    """Files of numbered documents. A "list" is the files' rows in the order in which they were written."""

    folder: Path
    kind: str
    files: dict = field(default_factory=dict)
    dropped: int | None = None
    """A filter drops the ids that are multiples of this."""

    def write(self, name, ids):
        self.files[name] = list(ids)
        self.folder.mkdir(exist_ok=True)
        # The text makes files large enough to be cut between lanes.
        rows, path = [document(n) | {"text": f"{n * 2654435761:x}" * 30} for n in ids], self._path(name)
        if self.kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, 7, compression="none")
        elif self.kind.startswith("jsonl"):
            lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
            path.write_bytes(gzip.compress(lines) if self.kind.endswith("gz") else lines)

    def remove(self, name):
        del self.files[name]
        self._path(name).unlink(missing_ok=True)

    def ids(self, name=None):
        ids = self.files[name] if name else chain(*self.files.values())
        return [n for n in ids if not self.dropped or n % self.dropped]

    def open(self):
        if self.kind == "memory":
            return NamedFiles(self.files)
        if self.kind == "list":
            return list(map(document, self.ids()))
        files, dropped = str(self._path("*")), self.dropped
        path = "parquet" if self.kind == "parquet" else "json"
        data = load_dataset(path, data_files=files, split="train", streaming=True).remove_columns("text")
        return data.filter(lambda row: row["id"] % dropped) if dropped else data

    def _path(self, name):
        return self.folder / f"{name}.{self.kind}"


class Audit:
    """Follows one source's passes with sets: what must still come in the present pass, and what may.

    Where a pass may or may not have ended, it follows both courses.
    """

    def __init__(self, items):
        self.items, self._courses = set(items), [(set(items), set())]

    def trained(self, item):
        courses = [(must - {item}, may - {item}) for must, may in self._courses if item in must or item in may]
        if item in self.items and not all(must for must, _ in self._courses):
            courses.append((self.items - {item}, set()))
        assert courses, f"{item} comes again or is gone, and {sorted(self._courses[0][0])[:20]} are still left"
        self._courses = courses

    def change(self, items, *, must=(), replacing=None):
        """The source now has these items. Those that are new to it may come in this pass, and some `must`.

        With `replacing`, they must come only if any of those was left.
        """
        new, self.items = set(items) - self.items, set(items)
        self._courses = [
            (
                (left & self.items) | (set(must) if replacing is None or left & set(replacing) else set()),
                (may & self.items) | new,
            )
            for left, may in self._courses
        ] + [(set(items), set())] * (not all(left for left, _ in self._courses))
