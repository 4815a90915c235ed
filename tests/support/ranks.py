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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from samestep import SamestepError, Topology
from samestep.runtime.exchange import Exchange

SLOW_IMPORTS = ("torch", "samestep.loader.loader", "datasets", "deepspeed", "accelerate", "transformers.trainer")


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
    multiprocessing.set_start_method("fork", force=True)  # As in a process that a launcher starts.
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

    Only one rank runs at a time, and they take turns at collectives, because they share the random generators.
    """
    board = _Board(size)

    def rank_main(rank):
        try:
            with board.turn:
                return function(_ThreadTopology(rank, size, board=board))
        except BaseException:
            board.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(rank_main, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]


class _Board:
    def __init__(self, size):
        self.turn, self.barrier, self.posts = threading.Lock(), threading.Barrier(size, timeout=120), [None] * size

    def share(self, rank, value):
        self.posts[rank] = pickle.dumps(value)
        self.turn.release()
        try:
            self.barrier.wait()
            posts = list(self.posts)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return [pickle.loads(post) for post in posts]


@dataclass(frozen=True)
class _ThreadTopology(Topology):
    board: _Board = None

    def connect(self, timeout, channel=""):
        return _ThreadExchange(self.rank, self.size, self.board)


@dataclass
class _ThreadExchange(Exchange):
    rank: int = 0
    size: int = 1
    board: _Board = None

    def all_gather(self, value):
        values = self.board.share(self.rank, value)
        for each in values:
            if isinstance(each, SamestepError):
                raise each
        return values

    def all_to_all(self, values):
        return [sent[self.rank] for sent in self.board.share(self.rank, values)]
