"""A short `make campaign`, and proof that its checks can fail."""

import subprocess
import sys

import pytest

from tests.campaign.corpus import RECIPES, write_corpus
from tests.campaign.training import Order, check_samples


def test_runs_killed_at_random_deliver_the_unbroken_runs_samples(pytestconfig):
    # In a process of its own: ranks must not be forked from one with the threads and groups of other tests.
    command = [sys.executable, "-m", "tests.campaign", "kills", "--runs", str(len(RECIPES))]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in ("kills of one rank", "kills of one worker", "kills of every process", "kills aimed at a save"):
        assert line in result.stdout


def test_the_cost_of_the_exchange_is_measured(pytestconfig):
    command = [sys.executable, "-m", "tests.campaign", "ranks", "2"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "all_to_all: KiB sent" in result.stdout


def test_the_campaign_notices_a_repeated_or_a_missing_batch(tmp_path):
    data, order = write_corpus(tmp_path), Order("parquet", {}, skip=[(3, 5)])
    samples = order.unbroken(data, 12)
    batches = [{"rank": 0, "first": first, "samples": samples[first : first + 4]} for first in (0, 4, 8)]
    assert check_samples(order, data, batches) == 12
    with pytest.raises(AssertionError, match="other samples at 8"):
        check_samples(order, data, [*batches[:2], batches[1] | {"first": 8}])
    with pytest.raises(AssertionError, match="never delivered"):
        check_samples(order, data, batches[::2])


def test_the_campaign_notices_an_orphan(pytestconfig):
    script = """
import os, time, tests.conftest
from tests.campaign import launcher
launcher.ORPHAN_SECONDS = 0.2
with launcher.Launch([launcher.Loopback], lambda report: os.fork() or time.sleep(60)) as job:
    job.finish()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "Processes have outlived their rank: a worker of rank 0" in result.stderr
