"""How many files a step draws on, where each file holds one topic."""

import inspect
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.corpora import GROUPS_PER_FILE, ROWS_PER_TOPIC
from benchmarks.timing import Case, Clock
from samestep import Loader

STEP = 256
LANES, BUFFER = (inspect.signature(Loader).parameters[name].default for name in ("lanes", "shuffle_buffer"))
GROUP_ROWS = ROWS_PER_TOPIC // GROUPS_PER_FILE
ROWS_HELD = LANES * GROUP_ROWS + BUFFER


def _datasets(open_files):
    """It holds as many rows as samestep does: a row group of each open file, and the rest in its buffer."""
    buffer_size = ROWS_HELD - open_files * GROUP_ROWS
    data = peers.stream("topics").shuffle(seed=0, buffer_size=buffer_size, max_buffer_input_shards=open_files)
    return data.with_format("arrow").iter(STEP, drop_last_batch=True)


def _measure(build):
    clock = Clock()
    counts = [np.unique(np.asarray(batch["id"]) // ROWS_PER_TOPIC).size for batch in build()]
    return {"files": float(np.mean(counts)), "peak_mib": clock.read()["peak_mib"]}


CASES = {
    "samestep": Case(partial(_measure, lambda: Loader(peers.stream("topics"), STEP)), runs=2),
    "datasets": Case(partial(_measure, lambda: _datasets(10)), runs=2),
    "datasets_tuned": Case(partial(_measure, lambda: _datasets(LANES)), runs=2),
}
