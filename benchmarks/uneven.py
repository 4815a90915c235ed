"""Corpora that are hard to shuffle: sorted, and in files of uneven size. Each is written once, under build/."""

import gzip
import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpora import raw_text, written
from benchmarks.setting import SHRINK

LABELS, ROWS = 10, 2**18 // SHRINK
GIANT_SHARE = 0.37
SORTED_FILES, SORTED_GROUPS, SORTED_GROUP_ROWS = 64, 16, 2048 // SHRINK
WEIGHTS = {"large": 0.81} | {f"small{number}": 0.01 for number in range(19)}
BOOKS, BOOKS_PER_FILE = 1024, 16


def files(name):
    """A row's `label` is its domain or date."""
    return written(f"uneven-{name}", _WRITERS[name])


def _log_normal(count, rows, random):
    shares = random.lognormal(0, 1, count)
    return np.ceil(shares * rows / shares.sum()).astype(int)


def _write_lines(folder, labels, suffix=".jsonl"):
    """One file for each array of labels. Rows of a higher label are longer, up to twice as long."""
    text, random = raw_text(), np.random.default_rng(1)
    for number, own in enumerate(labels):
        lengths = (random.lognormal(np.log(100), 0.8, len(own)) * (1 + own / (LABELS - 1))).astype(int)
        starts = random.integers(len(text), size=len(own))
        lines = "".join(
            json.dumps({"label": label, "file": number, "text": text[start : start + length]}) + "\n"
            for label, start, length in zip(own.tolist(), starts.tolist(), lengths.tolist(), strict=True)
        ).encode()
        (folder / f"part-{number:04}{suffix}").write_bytes(gzip.compress(lines, 1) if "gz" in suffix else lines)


def _write_domains(folder):
    sizes = _log_normal(400, ROWS, np.random.default_rng(0))
    _write_lines(folder, [np.full(size, number * LABELS // len(sizes)) for number, size in enumerate(sizes)])


def _write_one_file(folder):
    _write_lines(folder, [np.arange(ROWS) * LABELS // ROWS])


def _write_giant(folder):
    small = np.array_split(np.zeros(round(ROWS * (1 - GIANT_SHARE)), int), 63)
    _write_lines(folder, [*small[:20], np.ones(round(ROWS * GIANT_SHARE), int), *small[20:]])


def _write_compressed(folder):
    random = np.random.default_rng(0)
    labels = [np.full(size, random.integers(LABELS)) for size in _log_normal(400, ROWS, random)]
    _write_lines(folder, labels, ".jsonl.gz")


def _write_sorted(folder):
    rows = np.arange(SORTED_GROUPS * SORTED_GROUP_ROWS)
    for number in range(SORTED_FILES):
        table = pa.table(
            {"label": rows * LABELS // len(rows), "file": np.full(len(rows), number), "row": number * len(rows) + rows}
        )
        pq.write_table(table, folder / f"part-{number:04}.parquet", SORTED_GROUP_ROWS)


def _write_web(folder):
    """Only the size of the text matters here, so it is made to compress well."""
    sizes = _log_normal(400, 4 * ROWS, np.random.default_rng(0))
    for number, size in enumerate(sizes):
        columns = {"label": number * LABELS // len(sizes), "file": number, "text": "word " * 800}
        table = pa.table({name: pa.repeat(value, size) for name, value in columns.items()})
        pq.write_table(table, folder / f"part-{number:04}.parquet", 1000, use_dictionary=False, compression="zstd")


def _source(label, count):
    return lambda folder: _write_lines(folder, [np.full(2048 // SHRINK, label)] * count)


def _write_books(folder):
    """A token's remainder by the number of books is its book."""
    random = np.random.default_rng(0)
    for first, stop in pairwise(range(0, BOOKS + 1, BOOKS_PER_FILE)):
        lengths = random.lognormal(np.log(200_000 // SHRINK), 0.6, stop - first).astype(int)
        tokens = random.integers(49, size=lengths.sum()) * BOOKS + np.arange(first, stop).repeat(lengths)
        books = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens.astype(np.int32))
        pq.write_table(pa.table({"input_ids": books}), folder / f"part-{first:04}.parquet")


_WRITERS = {
    "domains": _write_domains,
    "web": _write_web,
    "one_file": _write_one_file,
    "giant": _write_giant,
    "sorted": _write_sorted,
    "compressed": _write_compressed,
    **{name: _source(int(name != "large"), 128 if name == "large" else 4) for name in WEIGHTS},
    "books": _write_books,
}
