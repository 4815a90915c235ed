"""From nothing to the first batch, afresh and from a saved state."""

import json
import pickle
from functools import partial
from itertools import islice

from benchmarks import peers
from benchmarks.corpora import FILES, ROWS_PER_FILE, made
from benchmarks.setting import FOLDER, MICRO_BATCH
from benchmarks.timing import Case, first_batch
from samestep import Loader

BATCHES = {percent: FILES * ROWS_PER_FILE * percent // 100 // MICRO_BATCH for percent in (1, 73, 1000)}
SETTINGS = {"samestep": {}, "one_lane": {"lanes": 1}}


def prepare():
    peers.zephon_index("rows", FILES)
    _zephon_states()
    for name in SETTINGS:
        with _samestep(name) as loader:
            for percent, batches in BATCHES.items():
                loader.seek((batches - 1) * MICRO_BATCH)
                next(iter(loader))
                _state_file(name, percent).write_text(json.dumps(loader.state_dict()))


def _state_file(name, percent):
    return FOLDER / f"state-{name}-{percent}.json"


def _samestep(name, percent=0):
    loader = Loader(peers.stream("rows"), MICRO_BATCH, repeat=True, **SETTINGS[name])
    if percent:
        loader.load_state_dict(json.loads(_state_file(name, percent).read_text()))
    return loader


def _zephon(percent=0):
    source = peers.zephon_source("rows", FILES, fetch=2048, exhausted_policy="repeat", stop_after_passes=None)
    pipeline = source.batch(MICRO_BATCH)
    if percent:
        pipeline.restore(pickle.loads((_zephon_states() / str(percent)).read_bytes()))
    return pipeline


def _zephon_states():
    def write(folder):
        pipeline, taken = _zephon(), 0
        batches = iter(pipeline)
        for percent, count in BATCHES.items():
            taken += sum(1 for _ in islice(batches, count - taken))
            assert taken == count
            (folder / str(percent)).write_bytes(pickle.dumps(pipeline.checkpoint()))
        batches.close()

    return made("zephon-states", write)


_BUILDERS = {"samestep": partial(_samestep, "samestep"), "one_lane": partial(_samestep, "one_lane"), "zephon": _zephon}
CASES = {
    f"{name}_{percent}": Case(partial(first_batch, partial(build, percent)))
    for name, build in _BUILDERS.items()
    for percent in (0, *BATCHES)
}
