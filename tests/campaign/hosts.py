"""A job on two hosts, which are network namespaces with a data folder each. They reach only each other."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from tests.campaign.corpus import write_corpus
from tests.campaign.kills import check_errors
from tests.campaign.launcher import Launch, kill
from tests.campaign.training import Order, Start, check_samples, train

LINK = "link0"


@dataclass
class Host:
    name: str
    address: str
    data: Path

    def ip(self, *arguments):
        return _ip("-netns", self.name, *arguments)

    @contextmanager
    def entered(self):
        """Sockets that are opened meanwhile belong to this host."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.name).open() as away:
            os.setns(away)
            try:
                with patch.dict(os.environ, GLOO_SOCKET_IFNAME=LINK):
                    yield
            finally:
                os.setns(home)

    def bytes_on_link(self):
        (link,) = json.loads(self.ip("-json", "-statistics", "link", "show", LINK))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def main(folder):
    if os.geteuid() or not shutil.which("ip"):
        raise SystemExit("Making network namespaces needs root and the `ip` command of iproute2.")
    with _two_hosts(folder) as (a, b):
        for recipe in ("parquet", "jsonl, map, filter", "indexed", "packed mix"):
            order = Order(recipe, {"lanes": 6, "shuffle_buffer": 60}, skip=[(100, 130)])
            print(f"{recipe}:")
            _run(order, a, b, folder / recipe)
        print(f"All delivered the unbroken run's samples. {a.bytes_on_link():,} bytes crossed the link.")


def _run(order, a, b, checkpoints):
    start = Start(0, 1, 2, 2, batches=10**6, batches_per_save=5)

    def launch(hosts, **changes):
        shape = replace(start, ranks=len(hosts), **changes)
        return Launch(hosts, train, order, shape, [host.data for host in hosts], checkpoints)

    with launch([a, a, b, b]) as killed:
        killed.wait_for("batch", 4 * 22)
        for process in killed.ranks[2:]:
            kill(-process.pid)
        _expect_failure(killed, "2 + 2 ranks, one host killed")
    batches = killed.events["batch"]
    if order.recipe != "indexed":  # Its ranks never talk.
        # A pulled cable closes no socket, so only the loader's timeout can end the job.
        with launch([a, b], batches_per_save=10**9, synchronous=False, timeout=10) as cut:
            cut.wait_for("batch", 2 * 10)
            b.ip("link", "set", LINK, "down")
            _expect_failure(cut, "1 + 1 ranks, link down, timeout 10 s")
        assert [error["type"] for error in cut.events["error"]] == ["TopologyError"] * 2
        b.ip("link", "set", LINK, "up")
        batches += cut.events["batch"]
    # The hosts change places, so that the state is loaded with another folder than it was saved with.
    with launch([b, a, a], micro_batch_size=3, num_workers=2, batches=60) as resumed:
        batches += resumed.succeed()["batch"]
    first = min(batch["first"] for batch in resumed.events["batch"])
    assert first, "The job did not resume from a checkpoint."
    print(f"  1 + 2 ranks, resumed at {first}: {check_samples(order, a.data, batches)} samples compared", flush=True)


def _expect_failure(job, story):
    began = time.monotonic()
    assert all(job.finish())
    check_errors(job.events["error"])
    raised = dict(Counter(error["type"] for error in job.events["error"]))
    print(f"  {story}: all gone after {time.monotonic() - began:.1f} s, with {raised}", flush=True)


@contextmanager
def _two_hosts(folder):
    # The addresses are reserved for documentation, and the link exists only between the two namespaces.
    a = Host(f"samestep-{os.getpid()}-a", "192.0.2.1", write_corpus(folder / "disk-a"))
    b = Host(f"samestep-{os.getpid()}-b", "192.0.2.2", write_corpus(folder / "another disk"))
    with ExitStack() as cleanup:
        for host in (a, b):
            _ip("netns", "add", host.name)
            cleanup.callback(_ip, "netns", "delete", host.name)
        a.ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", b.name)
        for host in (a, b):
            host.ip("address", "add", f"{host.address}/24", "dev", LINK)
            host.ip("link", "set", LINK, "up")
            host.ip("link", "set", "lo", "up")
        yield a, b


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE).stdout
