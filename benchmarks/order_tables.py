"""The comparisons of the stream order: how fair its steps are, and what that costs."""

from benchmarks.ratios import Excess, Row, compare, own

POINTS = 40
"""How many points of a pass the plot has. A multiple of ten."""
UNEVEN = {
    "domains": "400 uneven files, domains by name",
    "one_file": "One JSONL file, sorted by date",
    "giant": "One file of 37% among 63",
    "sorted": "64 Parquet files, each sorted by date",
    "compressed": "400 uneven gzip files, domains at random",
}
SHUFFLERS = {
    "samestep": "samestep",
    "datasets": "datasets",
    "datasets_equal": "datasets, equal memory",
    "zephon": "Zephon",
    "zephon_equal": "Zephon, equal memory",
    "litdata": "LitData",
    "litdata_equal": "LitData, equal memory",
}
HEAVY = {
    "jpeg_tar": "JPEGs in WebDataset",
    "jpeg_parquet": "JPEGs in Parquet",
    "books_jsonl": "Books in JSONL",
    "books_parquet": "Books in Parquet",
    "web": "Web text in Parquet",
}
HEAVY_PEERS = [
    ("jpeg_tar", "datasets"),
    ("jpeg_parquet", "datasets"),
    ("jpeg_parquet", "zephon"),
    ("books_parquet", "datasets"),
    ("web", "datasets"),
    ("web", "zephon"),
]
_MIX, _BOOKS = "An 81% source among 19", "Books, packed"
_FILTER = "A filter that keeps 1 row in 10,000: read for the first batch"

BESIDE_PEERS = {
    **{f"{work}: distance": (f"fairness.{corpus}_", "distance") for corpus, work in UNEVEN.items()},
    f"{_MIX}: its files in a step": ("variety.mix_", "files"),
    f"{_BOOKS}: books in a step": ("variety.books_", "books"),
    f"{UNEVEN['domains']}: peak memory": ("fairness.domains_", "peak_mib"),
    f"{_BOOKS}: peak memory": ("variety.books_", "peak_mib"),
}
"""For each line, how its cases' names begin, and its figure."""


def _against_global(work, corpus):
    cases = (f"fairness.{corpus}_{loader}" for loader in ("samestep", "global"))
    return compare(f"{work}: distance", *cases, "global shuffle", "distance", ("≤", 2))


def _against_peers(corpus):
    def excess(*loaders):
        return Excess(tuple(f"fairness.{corpus}_{loader}" for loader in loaders), f"fairness.{corpus}_global")

    peers = excess(*(loader for loader in SHUFFLERS if loader.startswith(("datasets", "zephon"))))
    work = f"{UNEVEN[corpus]}: distance beyond a global shuffle's"
    return Row(f"fairness.{corpus}_samestep/peers", work, excess("samestep"), "best peer", peers, ("≤", 0.5))


def _fairness(corpus, what, key, target):
    return own(f"{UNEVEN[corpus]}: {what}", f"fairness.{corpus}_samestep", key, target)


FAIRNESS = [
    _against_global(UNEVEN["domains"], "domains"),
    _against_global("The same as web text in Parquet", "web"),
    _against_global(UNEVEN["one_file"], "one_file"),
    own(f"{UNEVEN['one_file']}: lanes", "variety.one_file_reading", "lanes", ("=", 64)),
    own(f"{UNEVEN['one_file']}: reading on the busiest rank", "variety.one_file_reading", "busiest", ("≤", 1.25)),
    _fairness("giant", "error of its share", "gap_points", ("≤", 5)),
    _fairness("sorted", "distance", "distance", ("≤", 0.25)),
    own(f"{UNEVEN['sorted']}: repeated in the second pass", "fairness.second_pass", "share", ("≤", 0.2)),
    _fairness("compressed", "distance, worst tenth over best", "distance_spread", ("≤", 1.5)),
    _fairness("compressed", "files in a step, best tenth over worst", "files_spread", None),
    own(f"{_MIX}: its files in a step", "variety.mix_samestep", "files", ("≥", 32)),
    own(f"{_MIX}: reading on the busiest rank", "variety.mix_reading", "busiest", ("≤", 1.25)),
    own(f"{_BOOKS}: books in a step", "variety.books_samestep", "books", ("≥", 40)),
    own(f"{_BOOKS}: peak memory", "variety.books_samestep", "peak_mib", ("≤", 1536)),
    *map(_against_peers, UNEVEN),
    *(
        compare(
            f"{UNEVEN['domains']}: {what}",
            "fairness.domains_samestep",
            "fairness.zephon_random",
            "Zephon, random reads",
            key,
        )
        for what, key in [("distance", "distance"), ("bytes read over the corpus's", "times_read")]
    ),
]


def _heavy(corpus, what, key, most):
    return own(f"{HEAVY[corpus]}: {what}", f"memory.{corpus}", key, ("≤", most))


def _gzip(how, ours, theirs, against, key, most):
    return compare(f"Resume at 90% of gzip files{how}", f"starts.{ours}", f"starts.{theirs}", against, key, ("≤", most))


COSTS = [
    *(_heavy(corpus, "peak memory", "peak_mib", 512 if corpus == "web" else 1536) for corpus in HEAVY),
    _heavy("web", "CPU time to the first batch", "first_cpu_seconds", 1),
    *(
        compare(
            f"{HEAVY[corpus]}: peak memory on each of 2 ranks",
            f"memory.{corpus}_two",
            f"memory.{corpus}",
            "1 rank",
            "peak_mib",
            ("<", 1),
        )
        for corpus in ("jpeg_tar", "jpeg_parquet")
    ),
    *(
        compare(
            f"{HEAVY[corpus]}: peak memory", f"memory.{corpus}", f"memory.{corpus}_{peer}", SHUFFLERS[peer], "peak_mib"
        )
        for corpus, peer in HEAVY_PEERS
    ),
    own(_FILTER, "starts.filter", "rows_read", ("≤", 1_000_000)),
    compare(_FILTER, "starts.filter", "starts.filter_datasets", "datasets", "rows_read"),
    *(
        compare(work, f"collating.{ours}", f"collating.{theirs}", "DataLoader", "seconds", ("≤", 1.05))
        for work, ours, theirs in [
            ("Step with a slow `collate_fn`", "samestep", "dataloader"),
            ("Step with a slow `collate_fn`, `prepare`", "prepare", "dataloader"),
            ("Step with a slow `collate_fn`, `prepare` on a written stream", "prepare_written", "dataloader_written"),
        ]
    ),
    _gzip(", CPU time", "gzip", "gzip_floor", "decompression and a fresh start", "cpu_seconds", 1.25),
    _gzip(" on 2 ranks", "gzip_two", "gzip", "1 rank", "seconds", 0.75),
    _gzip(" with 2 workers", "gzip_workers", "gzip", "none", "seconds", 0.75),
]
