"""The first batch where it is far away: under a filter that keeps few rows, and after a resume deep in gzip files."""

import gzip
import json
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks import heavy, peers
from benchmarks.ranks import on_ranks
from benchmarks.setting import FOLDER, MICRO_BATCH
from benchmarks.timing import Case, first_batch
from samestep import Loader

SHARE = 0.9
STATE = FOLDER / "state-gzip.json"


def prepare():
    heavy.files("numbers")
    paths = heavy.files("gzip")
    rows = gzip.decompress(Path(paths[0]).read_bytes()).count(b"\n") * len(paths)
    with _gzip_loader() as loader:
        loader.seek(int(SHARE * rows) // MICRO_BATCH * MICRO_BATCH)
        next(iter(loader))
        STATE.write_text(json.dumps(loader.state_dict()))


def _filtered(build):
    counts = []

    def keep(rows):
        counts.append(len(rows))
        return pa.array(rows["score"].to_numpy() == 0)

    data = peers.stream_of(heavy.files("numbers")).with_format("arrow").filter(keep, batched=True)
    return first_batch(partial(build, data)) | {"rows_read": sum(counts)}


def _gzip_loader(**options):
    return Loader(peers.stream_of(heavy.files("gzip")), MICRO_BATCH, **options)


def _resumed(**options):
    loader = _gzip_loader(**options)
    loader.load_state_dict(json.loads(STATE.read_text()))
    return loader


def _decompress_and_start():
    """What a resume cannot avoid: decompressing each file up to its place, and the work of any start."""
    for path in heavy.files("gzip"):
        size = int.from_bytes(Path(path).read_bytes()[-4:], "little")  # A gzip file ends with its content's size.
        with gzip.open(path) as file:
            file.seek(int(SHARE * size))
    return _gzip_loader()


def _two_ranks():
    return max(on_ranks(2, partial(first_batch, _resumed)), key=lambda rank: rank["seconds"])


CASES = {
    "filter": Case(partial(_filtered, lambda data: Loader(data, MICRO_BATCH, collate_fn=len)), runs=1),
    "filter_datasets": Case(partial(_filtered, lambda data: data.shuffle(seed=0).iter(MICRO_BATCH)), runs=1),
    "gzip": Case(partial(first_batch, _resumed), runs=2),
    "gzip_floor": Case(partial(first_batch, _decompress_and_start), runs=2),
    "gzip_workers": Case(partial(first_batch, partial(_resumed, num_workers=2)), runs=2),
    "gzip_two": Case(_two_ranks, runs=2),
}
