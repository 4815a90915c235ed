"""Parquet files of token documents, packed into samples."""

from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH
from benchmarks.timing import Case, one_pass, passing
from samestep import Loader, Pack


def prepare():
    peers.zephon_index("documents", 4)


def _samestep(method):
    return Loader(peers.stream("documents"), MICRO_BATCH, pack=Pack(SEQ_LENGTH, method=method))


def _best_fit():
    figures = {}

    def batches():
        loader = _samestep("best_fit")
        yield from loader
        (figures["fill"],) = (value for name, value in loader.stats().items() if name.endswith("/fill"))

    return one_pass(batches) | figures


def _packed(data):
    return data.map(peers.group_texts, input_columns="input_ids", batched=True, remove_columns="id")


def _datasets(form):
    return DataLoader(_packed(peers.shuffled("documents", 20)).with_format(form), MICRO_BATCH)


def _datasets_equal():
    return DataLoader(_packed(peers.shuffled_equally("documents").with_format("numpy")), MICRO_BATCH)


def _zephon():
    documents = peers.zephon_source("documents", 4, fetch=4096)
    return peers.zephon_loader(documents.map_transform(lambda row: {"input_ids": row["input_ids"]}), pack=True)


CASES = {
    "samestep": passing(lambda: _samestep("concat")),
    "best_fit": Case(_best_fit, runs=2),
    "datasets": passing(lambda: _datasets("torch"), runs=2),
    "datasets_tuned": passing(lambda: _datasets("numpy"), runs=2),
    "datasets_equal": passing(_datasets_equal, runs=2),
    "zephon_tuned": passing(_zephon, runs=2),
    "floor": passing(lambda: peers.cut_tables(peers.arrow_floor("documents"))),
}
