"""Runs the code of `make gpu-check` on the CPU, so that it still works when a GPU comes."""

import gc
import os
import subprocess
import sys

import torch

from tests.gpu import rank
from tests.gpu.job import Job
from tests.support.ranks import run_processes


def run_on_the_cpu(checks, folder):
    gc.freeze()  # Trainer collects garbage again and again, which otherwise takes longer than the checks.
    job = Job(torch.device("cpu"), folder)
    for check in checks:
        check(job)
    return sorted(path.name for path in folder.glob("*/*-ranks"))


def test_the_checks_pass_on_the_cpu(tmp_path):
    assert run_processes(2, run_on_the_cpu, rank.CHECKS, tmp_path) == [["2-ranks"] * 3] * 2
    alone = rank.training.CHECKS + rank.MEASUREMENTS
    assert run_processes(1, run_on_the_cpu, alone, tmp_path) == [["1-ranks"] * 3 + ["2-ranks"] * 3]


def test_the_check_says_that_it_needs_a_gpu(pytestconfig):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.gpu"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert (result.returncode, "This check needs an NVIDIA GPU" in result.stderr) == (1, True)
