"""One rank of `make gpu-check`: joins an NCCL group, and runs the checks."""

import faulthandler
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.gpu import balancing, loading, speed, training
from tests.gpu.job import NCCL_SECONDS, Job

CHECKS = [*loading.CHECKS, *training.CHECKS]
MEASUREMENTS = [*speed.MEASUREMENTS, *balancing.MEASUREMENTS]
LIMIT_SECONDS = 240


def join_nccl():
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > gpus:
        # NCCL refuses two ranks on one GPU of one host. As two hosts, they talk through sockets.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", LOCAL_RANK=str(rank % gpus))
    device = torch.device("cuda", rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=timedelta(seconds=NCCL_SECONDS), device_id=device)
    return device


def passes(check, job):
    faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True)
    started, passed = time.monotonic(), True
    try:
        check(job)
    except Exception:
        passed = False
        traceback.print_exc()
    faulthandler.cancel_dump_traceback_later()
    passed = all(job.everyone(passed))
    if job.rank == 0:
        name = check.__name__.replace("_", " ")
        print(f"{'ok' if passed else 'FAILED':6} {job.size} rank(s), {time.monotonic() - started:5.1f} s: {name}")
    return passed


def main(folder, *only):
    job = Job(join_nccl(), Path(folder))
    checks = CHECKS + (MEASUREMENTS if job.size == 1 else [])
    results = [passes(each, job) for each in checks if not only or any(word in each.__name__ for word in only)]
    dist.destroy_process_group()
    sys.exit(not all(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
