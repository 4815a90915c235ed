"""Each loader's shuffle on the uneven corpora, at its defaults and with as much memory as samestep has.

A function takes corpora with their weights, and gives batches of `STEP` rows as dicts of columns.
"""

from functools import partial
from itertools import batched

import datasets
import litdata

import samestep
from benchmarks import peers, uneven
from benchmarks.peers import LANES, ROUND_ROWS

STEP = 1024
HELD_ROWS = 2 * ROUND_ROWS
"""samestep reads one round while it hands out another."""


def stream(corpus):
    return peers.stream_of(uneven.files(corpus))


def samestep_data(weights):
    sources = {corpus: (stream(corpus), weight) for corpus, weight in weights.items()}
    return samestep.mix(sources) if len(sources) > 1 else stream(*weights)


def _samestep(weights):
    return samestep.Loader(samestep_data(weights), STEP, repeat=len(weights) > 1)


def _datasets(weights, *, equal):
    def shuffled(corpus, weight):
        shares = {"buffer_size": int(HELD_ROWS * weight), "max_buffer_input_shards": max(round(LANES * weight), 1)}
        data = stream(corpus).reshard() if equal else stream(corpus)
        return data.shuffle(seed=0, **shares if equal else {})

    sources = [shuffled(*each) for each in weights.items()]
    if len(sources) > 1:
        sources = [datasets.interleave_datasets(sources, list(weights.values()), seed=0)]
    return sources[0].with_format("arrow").iter(STEP, drop_last_batch=True)


def zephon_batches(weights, buffer_size=None, **options):
    sources = {corpus: (uneven.files(corpus), weight) for corpus, weight in weights.items()}
    return _batches(each.payload for each in peers.zephon_rows(sources, HELD_ROWS, **options).shuffle(buffer_size))


def litdata_folder(corpus):
    """The rows in the order of their files. A chunk has as many as LitData's usual 64 MB hold of web text."""

    def numbers():  # One number for each row is the quickest to write and to read.
        for block in stream(corpus).with_format("numpy").iter(HELD_ROWS):
            yield from (block["file"] * uneven.LABELS + block["label"]).tolist()

    return str(peers.litdata_folder(corpus, numbers(), chunk_size=HELD_ROWS))


def _litdata(weights, **options):
    sources = [litdata.StreamingDataset(litdata_folder(corpus), shuffle=True, **options) for corpus in weights]
    if len(sources) > 1:
        sources = [litdata.CombinedStreamingDataset(sources, weights=list(weights.values()), iterate_over_all=False)]
    return _batches({"label": number % uneven.LABELS, "file": number // uneven.LABELS} for number in sources[0])


def _batches(rows):
    for batch in batched(rows, STEP, strict=False):
        if len(batch) == STEP:
            yield {name: [row[name] for row in batch] for name in ("label", "file")}


LOADERS = {
    "samestep": _samestep,
    "datasets": partial(_datasets, equal=False),
    "datasets_equal": partial(_datasets, equal=True),
    "zephon": zephon_batches,
    "zephon_equal": partial(zephon_batches, buffer_size=HELD_ROWS),
    "litdata": _litdata,
    "litdata_equal": partial(_litdata, item_shuffle_window="full"),
}
