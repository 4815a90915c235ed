"""As many ranks as one machine holds, and what the exchange costs each of them."""

import os
import socket
import stat
import struct
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from statistics import mean

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

from samestep import Loader, Topology
from samestep.runtime.exchange import Exchange
from tests.campaign.corpus import parquet
from tests.campaign.launcher import Launch, Loopback

TOKENS, BLOCK_ROWS, ROUNDS, MICRO_BATCH_SIZE = 512, 128, 3, 8
MIB_PER_RANK = 60


def main(folder, sizes):
    for size in sizes:
        if size * MIB_PER_RANK << 20 > psutil.virtual_memory().available:
            raise SystemExit(f"{size} ranks need about {size * MIB_PER_RANK} MiB, and less is free. Ask for fewer.")
        _write_files(folder / str(size), size)
        with Launch([Loopback] * size, _measure, folder / str(size), seconds=1200) as job:
            events = job.succeed()
        steps = sorted(events["batch"], key=lambda batch: (batch["number"], batch["rank"]))
        trained = [sample for batch in steps for sample in batch["samples"]]
        with _loader(folder / str(size), size, Topology.of()) as alone:
            unbroken = (sample for batch in alone for sample in batch["id"].tolist())
            assert trained == list(islice(unbroken, ROUNDS * BLOCK_ROWS * size))
        print(f"{size} ranks delivered one rank's {len(trained):,} samples. Per rank: {'mean':>10}{'largest':>12}")
        for name in events["cost"][0]["figures"]:
            values = [cost["figures"][name] for cost in events["cost"]]
            print(f"  {name:52}{mean(values):12.1f}{max(values):12.1f}", flush=True)


def _write_files(folder, count):
    """A file for each rank. There is a round more than is read, so that no pass ends."""
    folder.mkdir()
    rows = BLOCK_ROWS * (ROUNDS + 1)
    for number in range(count):
        ids = np.arange(number * rows, (number + 1) * rows)
        tokens = pa.FixedSizeListArray.from_arrays(ids.astype(np.int32).repeat(TOKENS), TOKENS)
        pq.write_table(pa.table({"id": ids, "input_ids": tokens}), folder / f"{number:04}.parquet")


def _loader(folder, size, topology):
    return Loader(parquet(folder), MICRO_BATCH_SIZE, lanes=size, shuffle_buffer=BLOCK_ROWS * size, topology=topology)


def _measure(report, folder):
    rank, size, world, cost = dist.get_rank(), dist.get_world_size(), Topology.of(), Counter()
    store = dist.distributed_c10d._get_default_store()
    with _loader(folder, size, _MeteredTopology(rank, size, world.members, cost=cost)) as loader:
        dist.barrier()
        keys = store.num_keys()
        batches, per_round = iter(loader), BLOCK_ROWS // MICRO_BATCH_SIZE
        for number in range(ROUNDS * per_round):
            if number == per_round:  # The first round also holds the ranks' comparison of their settings.
                figures = {name: value for name, value in cost.items() if name.startswith("connect")}
                cost.clear()
            report("batch", number=number, samples=next(batches)["id"].tolist())
        figures |= {f"one round's {name}": value / (ROUNDS - 1) for name, value in cost.items()}
        figures["store keys added, by all ranks"] = store.num_keys() - keys
        figures["descriptors, with the world group's"] = psutil.Process().num_fds()
        figures["private memory, MiB"] = psutil.Process().memory_full_info().uss / 2**20
        report("cost", figures=figures)
        dist.barrier()


@dataclass(frozen=True)
class _MeteredTopology(Topology):
    cost: Counter = field(default_factory=Counter)

    def connect(self, timeout, channel=""):
        if channel:  # The ranks' talk about failed batches runs on a thread, where the barriers would cross.
            return super().connect(timeout, channel)
        before = _sockets()
        with _metered(self.cost, "connect", []):
            exchange = super().connect(timeout)
            exchange.all_gather(None)  # The sockets open at the first call.
        return _MeteredExchange(exchange, self.rank, self.size, self.cost, _sockets() - before)


@dataclass
class _MeteredExchange(Exchange):
    inner: Exchange
    rank: int = 0
    size: int = 1
    cost: Counter = field(default_factory=Counter)
    sockets: set = field(default_factory=set)

    def all_gather(self, value):
        with _metered(self.cost, "all_gather", self.sockets):
            return self.inner.all_gather(value)

    def all_to_all(self, values):
        with _metered(self.cost, "all_to_all", self.sockets):
            return self.inner.all_to_all(values)


@contextmanager
def _metered(cost, name, sockets):
    """The barriers keep the other ranks' reading and planning out of the time."""
    me = psutil.Process()
    descriptors, threads, (sent, segments) = me.num_fds(), me.num_threads(), _sent(sockets)
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    cost[f"{name}: wall ms"] += 1000 * (time.perf_counter() - wall)
    cost[f"{name}: CPU ms"] += 1000 * (time.process_time() - cpu)
    dist.barrier()
    if sockets:
        now = _sent(sockets)
        cost.update({f"{name}: KiB sent": (now[0] - sent) / 1024, f"{name}: TCP segments sent": now[1] - segments})
    else:
        cost.update(
            {f"{name}: descriptors": me.num_fds() - descriptors, f"{name}: threads": me.num_threads() - threads}
        )


def _sockets():
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _sent(descriptors):
    """Bytes and segments with data, as the kernel counts them in `struct tcp_info`. Repeats are left out of bytes."""
    sent = segments = 0
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
        data_segs_out, bytes_sent, bytes_retrans = struct.unpack_from("156xI40xQQ", info)
        sent, segments = sent + bytes_sent - bytes_retrans, segments + data_segs_out
    return sent, segments
