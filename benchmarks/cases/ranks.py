"""The same pass on one rank, and on two processes that exchange rows over gloo."""

from functools import partial

from benchmarks import peers
from benchmarks.ranks import on_ranks
from benchmarks.setting import MICRO_BATCH
from benchmarks.timing import Case, one_pass
from samestep import Loader
from samestep.sources.opening import open_data


def _rank():
    lengths = []

    def build():
        source = open_data(peers.stream("rows"))
        visit = source.visit

        def counted(*args, **kwargs):
            for piece in visit(*args, **kwargs):
                lengths.append(len(piece.rows))
                yield piece

        source.visit = counted
        return Loader(source, MICRO_BATCH)

    return one_pass(build) | {"rows_read": sum(lengths)}


def _total(size):
    ranks = on_ranks(size, _rank)
    sums = {key: sum(rank[key] for rank in ranks) for key in ("cpu_seconds", "samples", "tokens", "rows_read")}
    return sums | {key: max(rank[key] for rank in ranks) for key in ("first_seconds", "peak_mib")}


CASES = {"one": Case(partial(_total, 1)), "two": Case(partial(_total, 2))}
