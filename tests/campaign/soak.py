"""Long runs with workers, which must not grow in memory, descriptors or threads."""

from itertools import islice

import psutil

from tests.campaign.corpus import write_corpus
from tests.campaign.launcher import Launch, Loopback
from tests.campaign.training import Order, epochs

READINGS = 10  # In each quarter of a run.
MOST_GROWTH = {"MiB": 1.03, "descriptors": 1.1, "threads": 1.1}  # Files and threads come and go.
# A recipe, its ranks, whether it repeats (if not, each epoch starts new workers) and its share of the batches.
PARTS = (
    ("packed mix", 2, True, 0.5),
    ("parquet", 1, False, 1),
    ("jsonl, map, filter", 1, False, 0.1),
    ("indexed", 1, False, 0.05),
)


def main(folder, batches):
    data, grown = write_corpus(folder / "data", scale=20), []
    print("The peak of each quarter of a run, and the last quarter's over the second's.")
    for recipe, ranks, repeat, share in PARTS:
        order, count = Order(recipe, {"repeat": repeat}), int(batches * share)
        with Launch([Loopback] * ranks, _consume, order, data, count, seconds=4 * 3600) as job:
            readings = job.succeed()["reading"]
        for rank in range(ranks):
            mine = [reading for reading in readings if reading["rank"] == rank]
            print(f"{recipe}, rank {rank} of {ranks}: {mine[-1]['batches']:,} batches, {mine[-1]['passes']} passes")
            for name, most in MOST_GROWTH.items():
                peaks = [
                    max(reading[name] for reading in mine[n : n + READINGS]) for n in range(0, len(mine), READINGS)
                ]
                growth = peaks[3] / peaks[1]  # The first quarter is the warm-up.
                print(f"  {name:12}", *(f"{peak:8.1f}" for peak in peaks), f"  x{growth:.3f}", flush=True)
                if growth > most:
                    grown.append(f"{recipe}, rank {rank}, {name}: {[round(reading[name]) for reading in mine]}")
    assert not grown, "\n".join(["These have grown:", *grown])


def _consume(report, order, data, count):
    with order.loader(data, 2, num_workers=2) as loader:
        for number, _ in enumerate(islice(epochs(loader), count), 1):
            if number % 1000 == 0:
                loader.state_dict()
                loader.stats()
            if number % (count // (4 * READINGS)) == 0:
                report("reading", batches=number, passes=loader.epoch, **_resources())


def _resources():
    """Of this rank and its workers together. Pages of files, such as libraries, are left out."""
    family = [psutil.Process(), *psutil.Process().children()]
    memory = [process.memory_info() for process in family]
    return {
        "MiB": sum(each.rss - each.shared for each in memory) / 2**20,
        "descriptors": sum(process.num_fds() for process in family),
        "threads": sum(process.num_threads() for process in family),
    }
