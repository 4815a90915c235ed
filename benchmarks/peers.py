"""Ways to open a corpus, which several groups of cases share."""

import inspect
from pathlib import Path

import datasets
import numpy as np
import torch

from benchmarks.corpora import files, made
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH, SHRINK
from samestep import Loader

PEER_BUFFER = 4096
LANES, ROUND_ROWS = (inspect.signature(Loader).parameters[key].default for key in ("lanes", "shuffle_buffer"))
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # A shuffled Parquet stream otherwise sleeps for 5 s at its end.


def stream(corpus, count=None):
    return stream_of(files(corpus, count))


def stream_of(paths):
    builder = {".parquet": "parquet", ".tar": "webdataset"}.get(Path(paths[0]).suffix, "json")
    return datasets.load_dataset(builder, data_files=paths, split="train", streaming=True)


def shuffled(corpus, count=None, buffer_size=PEER_BUFFER, form="numpy"):
    # DataLoader collates NumPy rows faster than it does those of the usual torch format.
    return stream(corpus, count).shuffle(seed=0, buffer_size=buffer_size).with_format(form)


def shuffled_equally(corpus):
    """As many row groups and rows are mixed at a time as in samestep."""
    return stream(corpus).reshard().shuffle(seed=0, buffer_size=ROUND_ROWS, max_buffer_input_shards=LANES)


def group_texts(documents):
    """The usual packing in `datasets`: join a batch of documents, cut it into samples and drop the rest."""
    tokens = np.concatenate(documents)
    return {"input_ids": tokens[: tokens.size - tokens.size % SEQ_LENGTH].reshape(-1, SEQ_LENGTH)}


def zephon_index(corpus, count):
    """Write the index that spares Zephon a look into each file."""
    from zephon.build_index import build_index

    first = Path(files(corpus, count)[0])
    if not first.with_name("index.json").exists():
        build_index(first.suffix[1:], first.parent, progress=False)


def zephon_source(corpus, count, *, fetch=None, **options):
    """A pipeline that shuffles files, and the rows within each. `fetch` rows are read at a time, by default 64."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    data = Dataset.from_path(corpus, str(Path(files(corpus, count)[0]).parent))
    chunk = (fetch or 1024) // SHRINK
    work = StaticMixtureWorkSource([data], {corpus: 1.0}, chunk, shuffle_within_shard=True, **options)
    return Pipeline(work).fetch(1, chunk) if fetch else Pipeline(work)


def zephon_rows(sources, fetch, **options):
    """Zephon's default order of `{name: (files, weight)}`. The runner and `fetch` only make it quicker."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    data = [Dataset.from_path(name, str(Path(paths[0]).parent)) for name, (paths, _) in sources.items()]
    work = StaticMixtureWorkSource(data, {name: weight for name, (_, weight) in sources.items()}, **options)
    return Pipeline(work).fetch(1, fetch).options(runner="inline")


def zephon_loader(pipeline, *, pack=False):
    if pack:
        pipeline = pipeline.pack_flat(SEQ_LENGTH, algorithm="wrap", emit_positions=False)
    return (batch.to_training() for batch in pipeline.batch(MICRO_BATCH))


def litdata_folder(name, items, **options):
    """The items in LitData's format. They are read only if the folder is missing."""

    def write(folder):
        from litdata.streaming import Cache

        cache = Cache(str(folder), **options)
        for number, item in enumerate(items):
            cache[number] = item
        cache.done()
        cache.merge()

    return made(f"litdata-{name}", write)


def arrow_floor(corpus):
    """No loader, but the least that one must do on `datasets`: read Arrow blocks, permute each, and cut batches."""
    data, random = stream(corpus).with_format("arrow"), np.random.default_rng(0)
    for shard in range(data.num_shards):
        for block in data.shard(data.num_shards, shard).iter(1024):
            yield block.take(random.permutation(block.num_rows))


def cut_tables(tables):
    return cut(table["input_ids"].combine_chunks().flatten().to_numpy() for table in tables)


def cut(arrays):
    """Batches from arrays of tokens."""
    size, left = MICRO_BATCH * SEQ_LENGTH, np.empty(0, np.int32)
    for array in arrays:
        tokens = np.concatenate([left, array]) if left.size else array
        for start in range(0, tokens.size - size + 1, size):
            yield torch.from_numpy(tokens[start : start + size].astype(np.int64).reshape(MICRO_BATCH, SEQ_LENGTH))
        left = tokens[tokens.size - tokens.size % size :]
