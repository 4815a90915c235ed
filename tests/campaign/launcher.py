"""Forks the ranks of a job from this process, which has imported everything already, and watches them."""

import gc
import json
import multiprocessing
import os
import signal
import socket
import threading
import time
import traceback
from collections import defaultdict
from contextlib import nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch.distributed as dist
from tqdm import tqdm

from samestep import SamestepError
from samestep.registry import registrations

ORPHAN_SECONDS = 20

# tqdm's own lock would be shared by all forked ranks, unlike real ones, and a rank killed with it would block the rest.
tqdm.set_lock(threading.RLock())


class Loopback:
    """The host of a job that runs on one."""

    address = "127.0.0.1"
    entered = nullcontext


class Launch:
    """Runs `function(report, *args)` on one rank for each entry of `hosts`. `report(event, **values)` reaches here.

    Nothing is killed when a rank fails: the others have to notice by themselves.
    """

    def __init__(self, hosts, function, *args, seconds=120):
        registrations()  # Imports the adapters here, and not in each rank.
        self.events = defaultdict(list)
        self._deadline, self._unread = time.monotonic() + seconds, b""
        self._reader, writer = os.pipe()
        with hosts[0].entered():
            listener = socket.create_server((hosts[0].address, 0), backlog=len(hosts))
        fork = multiprocessing.get_context("fork").Process
        self.ranks = [
            fork(target=_rank_main, args=(rank, hosts, listener, writer, function, args)) for rank in range(len(hosts))
        ]
        for process in self.ranks:
            process.start()
            os.setpgid(process.pid, process.pid)
        listener.close()
        os.close(writer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            # Workers inherit a rank's sentinel, so it becomes ready only when they have gone too.
            if not wait([process.sentinel], 0):
                kill(-process.pid)
            process.join()
            process.close()
        os.close(self._reader)

    def wait_for(self, event, count):
        """Return once the ranks have reported an event so many times."""
        while len(self.events[event]) < count:
            alive = self._listen()
            assert alive and not self.events["error"], f"The job ended by itself.\n{self._tracebacks()}"

    def finish(self):
        """Wait until the ranks have ended, and then all that they started. Returns the ranks' exit codes."""
        while any(process.is_alive() for process in self.ranks):
            self._listen()
        self._deadline = time.monotonic() + ORPHAN_SECONDS
        while self._listen("Processes have outlived their rank"):
            pass
        return [process.exitcode for process in self.ranks]

    def succeed(self):
        codes = self.finish()
        assert not any(codes), f"The exit codes are {codes}.\n{self._tracebacks()}"
        return self.events

    def workers(self):
        return [child.pid for process in self.ranks for child in psutil.Process(process.pid).children()]

    def _listen(self, complaint="The job hangs"):
        """Take in what was reported. False once no process is left that could report."""
        assert time.monotonic() < self._deadline, f"{complaint}: {self._living()}\n{self._tracebacks()}"
        if not wait([self._reader], 0.05):
            return True
        received = os.read(self._reader, 1 << 16)
        *lines, self._unread = (self._unread + received).split(b"\n")
        for event, values in map(json.loads, lines):
            self.events[event].append(values)
        return bool(received)

    def _living(self):
        ranks, living = {process.pid: rank for rank, process in enumerate(self.ranks)}, []
        for pid in psutil.pids():
            with suppress(OSError):
                if (group := os.getpgid(pid)) in ranks:
                    name = "rank" if pid == group else "a worker of rank"
                    living.append(f"{name} {ranks[group]} (pid {pid}, in {Path(f'/proc/{pid}/wchan').read_text()})")
        return ", ".join(living)

    def _tracebacks(self):
        return "\n".join(f"Rank {error['rank']}: {error['traceback']}" for error in self.events["error"])


def kill(pid):
    """SIGKILL for a process or, given a negative number, for a rank together with its workers."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _rank_main(rank, hosts, listener, writer, function, args):
    def report(event, **values):
        line = f"{json.dumps([event, values | {'rank': rank}])}\n".encode()
        assert len(line) <= 4096, "A longer write to a pipe may be cut or interleaved."
        os.write(writer, line)

    gc.freeze()  # A collection would copy every page that is shared with the parent.
    try:
        with hosts[rank].entered():
            with listener:
                address, port = listener.getsockname()
                serving = {} if rank else {"is_master": True, "master_listen_fd": listener.detach()}
            patience = timedelta(seconds=600)
            store = dist.TCPStore(address, port, timeout=patience, wait_for_workers=False, **serving)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=len(hosts), timeout=patience)
            function(report, *args)
            dist.destroy_process_group()
    except Exception as error:
        details = {"text": str(error)[:500], "traceback": traceback.format_exc()[-2500:]}
        report("error", type=type(error).__name__, ours=isinstance(error, SamestepError), **details)
        raise SystemExit(1) from None
