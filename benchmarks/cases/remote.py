"""Default settings against a server that is slow, or that fails."""

import itertools
import json
import os
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs  # noqa: F401  Imported before the clock starts, as torch and datasets are.
import zstandard

import samestep_adapters.datasets.loading  # noqa: F401
from benchmarks import corpora
from benchmarks.runner import FORK
from benchmarks.setting import SHRINK
from benchmarks.timing import Case, Clock
from samestep import Loader
from samestep.config.source import SourceConfig
from tests.support.servers import FileServer

REQUEST_SECONDS, STEP_SECONDS, STEP_ROWS, STEPS = 0.05, 0.2, 256, 36
SHAPES = {  # The suffix, the number of files, and the rows of a file and of a row group. A row has about 1 KB.
    "small": ("parquet", 256, 100, 100),
    "large": ("parquet", 8, 16_000, 1000),
    "jsonl": ("jsonl", 64, 1000, None),
    "zstd": ("jsonl.zst", 1, 128_000 // SHRINK, None),
    "group": ("parquet", 1, 110_000 // SHRINK, 110_000),
}


def prepare():
    for shape in SHAPES:
        _files(shape)


def _files(shape):
    return corpora.written(f"remote-{shape}", partial(_write, *SHAPES[shape]))


def _write(suffix, files, rows, group_rows, folder):
    random = np.random.default_rng(0)
    for number in range(files):
        path = folder / f"part-{number:04}.{suffix}"
        table = pa.table(
            {"id": number * rows + np.arange(rows), "text": [random.bytes(500).hex() for _ in range(rows)]}
        )
        if suffix == "parquet":
            pq.write_table(table, path, group_rows)
        else:
            lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode()
            path.write_bytes(zstandard.compress(lines, 1) if suffix.endswith("zst") else lines)


@contextmanager
def _served(shape, protocol, delay=0.0, faults=(None,)):
    """A config entry, and a call that tells how many times its files have been sent."""
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1")
    server = FileServer({f"data/{Path(path).name}": Path(path).read_bytes() for path in _files(shape)}, delay)
    answers, (ours, theirs) = itertools.cycle(faults), FORK.Pipe()
    server.fault = lambda request: next(answers)

    def serve():
        with server:
            theirs.recv()
            theirs.send(sum(server.sent) / sum(map(len, server.files.values())))

    (process := FORK.Process(target=serve)).start()
    suffix = SHAPES[shape][0]
    try:
        entry = server.source(protocol, "parquet" if suffix == "parquet" else "json", f"data/*.{suffix}")
        yield entry, lambda: ours.send(None) or ours.recv()
    finally:
        process.kill()
        process.join()


def _configured(entry):
    return SourceConfig(**entry)


def _mapped(entry):
    return datasets.load_dataset(**entry, split="train", streaming=True).map(lambda row: {"length": len(row["text"])})


def _slow(shape, protocol, make=_configured):
    with _served(shape, protocol, REQUEST_SECONDS) as (entry, _):
        data = make(entry)
        clock, waited = Clock(), 0.0
        with Loader(data, STEP_ROWS) as loader:
            next(batches := iter(loader))
            first_seconds = clock.seconds
            for _ in range(STEPS):
                time.sleep(STEP_SECONDS)
                asked = time.perf_counter()
                next(batches)
                waited += time.perf_counter() - asked
            return {"first_seconds": first_seconds, "share": waited / (clock.seconds - first_seconds)}


def _failing(shape):
    faults = [*[None] * 9, (503, {}), *[None] * 9, "cut"]
    with _served(shape, "http", faults=faults) as (entry, times_sent):
        with Loader(_configured(entry), 1000, drop_last=False) as loader:
            numbers = np.concatenate([batch["id"] for batch in loader])
        assert np.array_equal(np.sort(numbers), np.arange(SHAPES[shape][2]))
        return {"times_read": times_sent()}


CASES = {
    "parquet": Case(partial(_slow, "small", "s3"), runs=1),
    "large": Case(partial(_slow, "large", "s3"), runs=1),
    "jsonl": Case(partial(_slow, "jsonl", "http"), runs=1),
    "mapped": Case(partial(_slow, "small", "s3", _mapped), runs=1),
    "failing_zstd": Case(partial(_failing, "zstd"), runs=1),
    "failing_parquet": Case(partial(_failing, "group"), runs=1),
}
