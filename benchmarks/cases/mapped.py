"""Fixed token rows in memory-mapped files, each library on its own format."""

import datasets
import litdata
import torch
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.corpora import files, made, token_matrices
from benchmarks.setting import MICRO_BATCH, SEQ_LENGTH
from benchmarks.timing import passing
from samestep import Loader


def prepare():
    for folder in (_arrow_folder(), _litdata_folder("rows"), _litdata_folder("tokens")):
        for path in folder.iterdir():
            path.read_bytes()


def _arrow_folder():
    def write(folder):
        data = datasets.Dataset.from_parquet(files("rows"), keep_in_memory=True)
        data.save_to_disk(folder)

    return made("arrow", write)


def _litdata_folder(layout):
    rows = (row for matrix in token_matrices() for row in matrix)
    if layout == "rows":
        return peers.litdata_folder(layout, ({"input_ids": row.copy()} for row in rows), chunk_bytes="64MB")
    options = {"chunk_size": SEQ_LENGTH * 8192, "item_loader": litdata.TokensLoader()}
    return peers.litdata_folder(layout, map(torch.tensor, rows), **options)


def _litdata(layout, item_loader=None):
    data = litdata.StreamingDataset(str(_litdata_folder(layout)), item_loader=item_loader, shuffle=True)
    return litdata.StreamingDataLoader(data, batch_size=MICRO_BATCH)


def _datasets():
    data = datasets.load_from_disk(_arrow_folder()).with_format("numpy")
    return DataLoader(data, MICRO_BATCH, sampler=torch.utils.data.RandomSampler(data, num_samples=len(data) // 4))


CASES = {
    "samestep": passing(lambda: Loader(datasets.load_from_disk(_arrow_folder()), MICRO_BATCH)),
    "datasets": passing(_datasets, runs=2),
    "litdata": passing(lambda: _litdata("rows")),
    "litdata_tokens": passing(lambda: _litdata("tokens", litdata.TokensLoader(SEQ_LENGTH))),
}
