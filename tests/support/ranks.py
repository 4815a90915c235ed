"""Runs a function on several ranks: in real processes over gloo, or quickly in threads."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from samestep import Topology
from samestep.runtime.exchange import GlooExchange

SLOW_IMPORTS = ("torch", "samestep.loader.loader", "datasets", "deepspeed", "accelerate", "transformers.trainer")
SLOW_IMPORTS += ("lightning", "torch.distributed.checkpoint", "torch.distributed.fsdp")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_processes(size, function, *args, timeout=300):
    """Each rank's result of the module-level `function(*args)`, called with a gloo world group in place."""
    context = multiprocessing.get_context("forkserver")
    # Ranks fork from a server that has imported the frameworks once, so a launch takes well under a second.
    context.set_forkserver_preload([name for name in SLOW_IMPORTS if name in sys.modules])
    with tempfile.TemporaryDirectory() as folder:
        job = (size, free_port(), dict(os.environ), Path(folder), function, args)
        processes = [context.Process(target=_rank_main, args=(rank, *job)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while (running := [p.sentinel for p in processes if p.is_alive()]) and not any(
                p.exitcode for p in processes
            ):
                assert wait(running, deadline - time.monotonic()), f"the ranks still run after {timeout} s"
        finally:
            for process in processes:
                process.kill()
                process.join()
        failures = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        assert not any(p.exitcode for p in processes), f"exit codes {[p.exitcode for p in processes]}\n{failures}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _rank_main(rank, size, port, environment, folder, function, args):
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank))
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    multiprocessing.set_start_method(None, force=True)  # As in a process that a launcher starts.
    try:
        dist.init_process_group("gloo")
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise


def run_threads(size, function):
    """Each rank's result of `function(topology)`.

    The ranks use the real exchange, with queues in place of gloo's sockets. Only one rank runs at a time, until it
    has to wait for a message, because they share the random generators.
    """
    network = _Network(size)

    def rank_main(rank):
        with network.turn:
            try:
                return function(_ThreadTopology(rank, size, network=network))
            finally:
                network.ended.add(rank)
                for mail in network.mail:
                    mail.notify()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(rank_main, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, _PeerEnded))
    return [future.result() for future in futures]


class _PeerEnded(BaseException):
    """The sender has returned or failed. This is no `Exception`, so that the loader does not handle it."""


class _Network:
    def __init__(self, size):
        self.turn, self.queues, self.ended = threading.Lock(), defaultdict(deque), set()
        self.mail = [threading.Condition(self.turn) for _ in range(size)]


@dataclass
class _Group:
    """The calls of a gloo process group that the exchange makes."""

    network: _Network
    rank: int
    channel: str

    def send(self, tensors, peer, tag):
        self.network.queues[self.channel, self.rank, peer, tag].append(tensors[0].clone())
        self.network.mail[peer].notify()
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensors, peer, tag):
        network, queue = self.network, self.network.queues[self.channel, peer, self.rank, tag]

        def wait():
            answered = network.mail[self.rank].wait_for(lambda: queue or peer in network.ended, 120)
            assert answered, "the ranks wait for each other"
            if not queue:
                raise _PeerEnded(f"rank {self.rank} waits for rank {peer}, which has ended")
            tensors[0].copy_(queue.popleft().view_as(tensors[0]))

        return SimpleNamespace(wait=wait)

    def alltoall_base(self, incoming, outgoing, *_):
        for peer, each in enumerate(outgoing):
            self.send([each], peer, "all to all")
        for peer, each in enumerate(incoming):
            self.recv([each], peer, "all to all").wait()
        return SimpleNamespace(wait=lambda: None)


@dataclass(frozen=True)
class _ThreadTopology(Topology):
    network: _Network = None

    def connect(self, timeout, channel=""):
        if self.size == 1:
            return super().connect(timeout, channel)
        return _ThreadExchange(_Group(self.network, self.rank, channel), self.size)


class _ThreadExchange(GlooExchange):
    def __init__(self, group, size):
        super().__init__(tuple(range(size)), group.rank, 120, group.channel)
        self.group = group

    def _connected(self):
        return nullcontext(self.group)

    def still_working(self):
        """Silent, because the clock must not decide when another rank gets its turn."""
