"""How many files or books a step draws on, and how the ranks share the reading."""

from functools import partial
from itertools import islice

import litdata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks import peers, shufflers, uneven
from benchmarks.ranks import on_ranks
from benchmarks.setting import SEQ_LENGTH, SHRINK
from benchmarks.shufflers import STEP
from benchmarks.timing import Case, Clock
from samestep import Loader, Pack, mix

IS_TIMED = False
MIX_STEPS, RANKS = 64 // SHRINK, 8
BOOK_STEP, BOOK_STEPS = 128, 256 // SHRINK
HELD_SAMPLES = 24_576 // SHRINK
"""Two of samestep's rounds of 96 MiB, in int32 tokens."""


def prepare():
    for corpus in ("one_file", "books", *uneven.WEIGHTS):
        uneven.files(corpus)
    for corpus in uneven.WEIGHTS:
        shufflers.litdata_folder(corpus)
    _litdata_books()


def _mix(loader):
    steps = islice(shufflers.LOADERS[loader](uneven.WEIGHTS), MIX_STEPS)
    return {"files": np.mean([np.unique(np.array(step["file"])[np.array(step["label"]) == 0]).size for step in steps])}


def _read_on_one_rank(weights):
    counts = []

    def count(row):  # A `map` runs on the rank that reads.
        counts.append(1)
        return row

    data = mix({corpus: (shufflers.stream(corpus).map(count), weight) for corpus, weight in weights.items()})
    with Loader(data, STEP // RANKS, repeat=True) as loader:
        list(islice(loader, MIX_STEPS))
        return sum(counts), loader.plan()[0].lanes


def _reading(weights):
    counts, lanes = zip(*on_ranks(RANKS, partial(_read_on_one_rank, weights)), strict=True)
    return {"busiest": max(counts) / np.mean(counts), "lanes": lanes[0]}


def _books(build):
    """Each loader gives packed samples."""
    clock, samples = Clock(), iter(build())
    counts = [
        np.count_nonzero(np.bincount(np.concatenate([next(samples) for _ in range(BOOK_STEP)]) % uneven.BOOKS))
        for _ in range(BOOK_STEPS)
    ]
    return {"books": np.mean(counts), "peak_mib": clock.read()["peak_mib"]}


def _samestep():
    loader = Loader(shufflers.stream("books"), BOOK_STEP, pack=Pack(SEQ_LENGTH))
    return (sample for batch in loader for sample in batch["input_ids"].numpy())


def _datasets(**options):
    def pack(books):
        samples = peers.group_texts([book.values.to_numpy() for book in books["input_ids"]])["input_ids"]
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(samples.ravel(), SEQ_LENGTH)})

    data = shufflers.stream("books").with_format("arrow").map(pack, batched=True, batch_size=1)
    blocks = data.shuffle(seed=0, **options).iter(BOOK_STEP)
    return (sample.values.to_numpy() for block in blocks for sample in block["input_ids"])


def _zephon(buffer_size=None):
    samples = peers.zephon_rows({"books": (uneven.files("books"), 1.0)}, uneven.BOOKS_PER_FILE, chunk_size=128)
    batches = (
        samples.pack_flat(SEQ_LENGTH, algorithm="wrap", emit_positions=False).shuffle(buffer_size).batch(BOOK_STEP)
    )
    return (sample for batch in batches for sample in np.asarray(batch.to_training()["input_ids"]))


def _litdata_books():
    columns = (pq.read_table(path)["input_ids"] for path in uneven.files("books"))
    books = (torch.tensor(book.values.to_numpy()) for column in columns for book in column)
    return peers.litdata_folder(
        "books", books, chunk_size=SEQ_LENGTH * 8192 // SHRINK, item_loader=litdata.TokensLoader()
    )


def _litdata(**options):
    loader = litdata.TokensLoader(SEQ_LENGTH)
    return map(np.array, litdata.StreamingDataset(str(_litdata_books()), item_loader=loader, shuffle=True, **options))


_PACKERS = {
    "samestep": _samestep,
    "datasets": _datasets,
    "datasets_equal": partial(_datasets, buffer_size=HELD_SAMPLES),
    "zephon": _zephon,
    "zephon_equal": partial(_zephon, HELD_SAMPLES),
    "litdata": _litdata,
    "litdata_equal": partial(_litdata, item_shuffle_window="full"),
}
CASES = {
    **{f"mix_{loader}": Case(partial(_mix, loader), runs=1) for loader in shufflers.LOADERS},
    **{f"books_{loader}": Case(partial(_books, build), runs=1) for loader, build in _PACKERS.items()},
    "mix_reading": Case(partial(_reading, uneven.WEIGHTS), runs=1),
    "one_file_reading": Case(partial(_reading, {"one_file": 1}), runs=1),
}
