"""Imports Megatron once, then forks the ranks of one job for each line of JSON that it reads."""

import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from samestep.registry import registrations
from tests.megatron import cpu_shim
from tests.megatron.launch import HAS_PRETRAIN
from tests.support.ranks import free_port

TIMEOUT = 240
IMPORTED_LATE = ("megatron.core.tokenizers.text", "transformers.models.auto.tokenization_auto", "PIL.Image")


def rank_main(rank, port, job):
    os.setpgid(0, 0)  # So that its workers can be killed with it.
    folder = Path(job["folder"])
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["WORLD_SIZE"] = str(job["ranks"])
    os.chdir(job["cwd"])
    try:
        function, arguments = pickle.loads((folder / "call").read_bytes())
        function(folder / f"{rank}.events", *arguments)
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def run(job):
    """Each rank's exit code. Ranks that are left waiting for a failed one are killed."""
    context, port = multiprocessing.get_context("fork"), free_port()
    ranks = [context.Process(target=rank_main, args=(rank, port, job)) for rank in range(job["ranks"])]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + TIMEOUT
    while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
        if any(rank.exitcode for rank in ranks):
            deadline = min(deadline, time.monotonic() + 3)
        wait([rank.sentinel for rank in ranks if rank.is_alive()], 0.1)
    for rank in ranks:
        try:
            os.killpg(rank.pid, signal.SIGKILL)
        except ProcessLookupError:
            rank.kill()
        rank.join()
    return [rank.exitcode for rank in ranks]


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.path.append(str(Path(sys.prefix, "nvrx")))  # Megatron saves asynchronously with nvidia-resiliency-ext.
    cpu_shim.install(training=HAS_PRETRAIN)
    for name in ("data", "checks", *["job"] * HAS_PRETRAIN):
        import_module(f"tests.megatron.{name}")
    for name in IMPORTED_LATE:
        import_module(name)
    registrations()
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), file=answers)


if __name__ == "__main__":
    main()
