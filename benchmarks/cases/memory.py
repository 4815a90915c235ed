"""Peak memory and the first batch on heavy rows, over more than two rounds."""

from functools import partial
from itertools import batched, islice

from torch.utils.data import DataLoader

from benchmarks import heavy, peers
from benchmarks.order_tables import HEAVY_PEERS
from benchmarks.ranks import on_ranks
from benchmarks.setting import MICRO_BATCH, SHRINK
from benchmarks.timing import Case, Clock
from samestep import Loader

ROWS = {"jpeg_tar": 2048, "jpeg_parquet": 2048, "books_jsonl": 256, "books_parquet": 256, "web": 20_480}


def prepare():
    for corpus in ROWS:
        heavy.files(corpus)


def _sizes(rows):
    return [row["jpg"].size if "jpg" in row else len(row["text"]) for row in rows]


def _measure(corpus, build, ranks=1):
    clock = Clock()
    batches = iter(build(heavy.files(corpus)))
    next(batches)
    first = clock.read()["cpu_seconds"]
    list(islice(batches, ROWS[corpus] // MICRO_BATCH // ranks // SHRINK))
    return {"first_cpu_seconds": first, "peak_mib": clock.read()["peak_mib"]}


def _samestep(files):
    return Loader(peers.stream_of(files), MICRO_BATCH, collate_fn=_sizes)


def _datasets(files):
    return DataLoader(peers.stream_of(files).shuffle(seed=0), MICRO_BATCH, collate_fn=_sizes)


def _zephon(files):
    return map(len, batched(peers.zephon_rows({"heavy": (files, 1.0)}, 1000).shuffle(), MICRO_BATCH, strict=False))


def _two_ranks(corpus):
    return max(on_ranks(2, partial(_measure, corpus, _samestep, 2)), key=lambda rank: rank["peak_mib"])


_PEERS = {"datasets": _datasets, "zephon": _zephon}
CASES = {
    **{corpus: Case(partial(_measure, corpus, _samestep), runs=3 if corpus == "web" else 1) for corpus in ROWS},
    **{f"{corpus}_two": Case(partial(_two_ranks, corpus), runs=1) for corpus in ("jpeg_tar", "jpeg_parquet")},
    **{f"{corpus}_{peer}": Case(partial(_measure, corpus, _PEERS[peer]), runs=1) for corpus, peer in HEAVY_PEERS},
}
