"""Parquet files of fixed token rows."""

import grain
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.corpora import FILES, files
from benchmarks.setting import MICRO_BATCH, WORKERS
from benchmarks.timing import passing
from samestep import Loader


def prepare():
    for count in (4, FILES):
        peers.zephon_index("rows", count)


def _grain(window=peers.PEER_BUFFER, **interleave):
    parts = grain.MapDataset.source(files("rows")).shuffle(seed=0).map(grain.experimental.ParquetIterDataset)
    rows = grain.experimental.InterleaveIterDataset(parts, **interleave)
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=window, seed=0)
    return map(torch.from_numpy, rows.map(lambda row: row["input_ids"]).batch(MICRO_BATCH))


CASES = {
    "samestep": passing(lambda: Loader(peers.stream("rows"), MICRO_BATCH)),
    "samestep_workers": passing(lambda: Loader(peers.stream("rows"), MICRO_BATCH, num_workers=WORKERS), runs=2),
    "datasets": passing(lambda: DataLoader(peers.shuffled("rows", 10, form="torch"), MICRO_BATCH), runs=2),
    "datasets_tuned": passing(lambda: DataLoader(peers.shuffled("rows", 10), MICRO_BATCH), runs=2),
    "datasets_iter": passing(lambda: peers.shuffled("rows").with_format("torch").iter(MICRO_BATCH), runs=2),
    "datasets_equal": passing(lambda: peers.shuffled_equally("rows").with_format("torch").iter(MICRO_BATCH), runs=2),
    "grain": passing(lambda: _grain(cycle_length=4), runs=2),
    "grain_tuned": passing(lambda: _grain(cycle_length=1, iter_buffer_size=512), runs=2),
    "grain_equal": passing(lambda: _grain(peers.ROUND_ROWS, cycle_length=FILES, iter_buffer_size=512), runs=2),
    "zephon": passing(lambda: peers.zephon_loader(peers.zephon_source("rows", 4)), runs=2),
    "zephon_tuned": passing(lambda: peers.zephon_loader(peers.zephon_source("rows", FILES, fetch=2048)), runs=2),
    "floor": passing(lambda: peers.cut_tables(peers.arrow_floor("rows"))),
    "decoding": passing(
        lambda: peers.cut_tables(pq.read_table(path, use_threads=False) for path in files("rows")), runs=2
    ),
}
