"""From nothing to the first batch, afresh and from a saved state."""

import json
from functools import partial

from benchmarks import peers
from benchmarks.corpora import FILES, ROWS_PER_FILE
from benchmarks.setting import FOLDER, MICRO_BATCH
from benchmarks.timing import Case, first_batch
from samestep import Loader

BATCHES = {percent: FILES * ROWS_PER_FILE * percent // 100 // MICRO_BATCH for percent in (1, 73, 1000)}


def prepare():
    with _samestep() as loader:
        for percent, batches in BATCHES.items():
            loader.seek((batches - 1) * MICRO_BATCH)
            next(iter(loader))
            _state_file(percent).write_text(json.dumps(loader.state_dict()))


def _state_file(percent):
    return FOLDER / f"state-{percent}.json"


def _samestep(percent=0):
    loader = Loader(peers.stream("rows"), MICRO_BATCH, repeat=True)
    if percent:
        loader.load_state_dict(json.loads(_state_file(percent).read_text()))
    return loader


CASES = {f"samestep_{percent}": Case(partial(first_batch, partial(_samestep, percent))) for percent in (0, *BATCHES)}
