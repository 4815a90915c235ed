"""The example script with the configs in configs/, the DeepSpeed guide, and the demo."""

import contextlib
import gzip
import io
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.deepspeed import jobs  # noqa: F401  It spares the ranks a JIT build.
from tests.support.guides import assert_shown, follow, samestep
from tests.support.ranks import run_processes

ROOT = Path(__file__).parents[2]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return import_module("demo")


def run_script(folder, script, arguments):
    os.chdir(folder)
    sys.argv = ["", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        loader = runpy.run_path(str(script))["loader"]
    lines = re.findall(r"^step (\d+) samples (\w+) loss (\S+)$", output.getvalue(), re.MULTILINE)
    return [line[:2] for line in lines], [float(line[2]) for line in lines], loader.stats(), output.getvalue()


def example(folder, config, steps):
    arguments = [f"--deepspeed_config={config}", f"--steps={steps}", "--save-every=5"]
    return run_script(folder, ROOT / "examples" / "deepspeed_train.py", arguments)[:3]


def run_launch(launch):
    result = run_processes(launch.ranks, run_script, Path.cwd(), launch.script, launch.arguments)[0]
    assert_shown(launch.shown, result[3])
    return result


@pytest.mark.newest  # DeepSpeed 0.18 divides these gradients by the accumulation steps twice.
def test_the_guide_makes_the_planned_passes_resumes_on_other_ranks_and_adds_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = follow("guide-deepspeed.md")
    digests, losses, stats, output = run_launch(next(guide))
    assert len({digest for _, digest in digests}) == 15
    assert losses[-1] < losses[0]
    planned = json.loads(samestep(["plan", "deepspeed-run.json", "--steps", "15", "--json"])[1])["sources"]
    for name, source in planned.items():
        assert stats[f"{name}/passes"] == pytest.approx(source["passes"], rel=0.03)
    for kind in ("training", "validation"):
        each = set(map(float, re.search(f"^{kind} loss: (.*)", output, re.MULTILINE)[1].split()[1::2]))
        assert len(each) == 3 and all(3 < loss < math.log(512) + 0.2 for loss in each)

    resumed = run_launch(next(guide))
    assert resumed[0] == digests[10:]
    assert resumed[1] == pytest.approx(losses[10:], rel=1e-4)

    revised = run_launch(next(guide))[2]
    assert revised["position"] == 240
    assert revised["docstrings/samples"] == pytest.approx(0.2 * 120, abs=1)
    assert list(guide) == []


def test_zero_3_with_workers_and_a_schedule_resumes_bit_for_bit(tmp_path, demo):
    demo.write_corpus(tmp_path / "corpus")
    config = ROOT / "configs" / "deepspeed_zero3.json"
    digests, losses, stats = run_processes(2, example, tmp_path, config, 8)[0]
    assert stats["position"] == 3 * 8 + 3 * 12 + 2 * 24
    assert run_processes(2, example, tmp_path, config, 8)[0][:2] == (digests[5:], losses[5:])


@pytest.mark.newest  # DeepSpeed 0.18 divides these gradients by the accumulation steps twice.
def test_the_demo_kills_a_job_and_resumes_it():
    done = subprocess.run([sys.executable, ROOT / "examples" / "demo.py"], capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    resumed = re.findall(r"^ +(\d+)  (\w{12}) +\S+  \2 +\S+ +3  same$", done.stdout, re.MULTILINE)
    assert [int(step) for step, _ in resumed] == list(range(11, 21))


def test_the_demo_takes_the_users_own_files(tmp_path, demo):
    demo.write_corpus(tmp_path / "corpus")
    own = tmp_path / "my [own] data"
    shutil.copytree(tmp_path / "corpus" / "code", own / "deeper")
    (own / ".hidden").write_text("not data")
    (own / "more.jsonl.gz").write_bytes(gzip.compress(b'{"text": "A short document."}\n'))
    source = demo.source_for(str(own))
    assert (source["path"], len(source["data_files"])) == ("json", 4)
    assert len(demo.source_for(f"{tmp_path}/corpus/prose/[01].txt")["data_files"]) == 2
    for data, message in ((tmp_path / "corpus", "several formats"), (tmp_path / "missing", "no files")):
        with pytest.raises(SystemExit, match=message):
            demo.source_for(str(data))

    config = json.loads((ROOT / "configs" / "deepspeed.json").read_text())
    config["samestep"]["data"] = {"data": source}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(run_processes(1, example, tmp_path, "config.json", 2)[0][0]) == 2


def test_the_demo_fails_if_the_runs_differ(demo):
    unbroken = {step: (f"{step:012}", 1.0) for step in range(1, 21)}
    killed, resumed = ({step: unbroken[step] for step in steps} for steps in (range(1, 14), range(11, 21)))
    assert demo.compare(unbroken, killed, resumed)
    assert not demo.compare(unbroken, killed, resumed | {15: ("other", 1.0)})
    assert not demo.compare(unbroken, killed, resumed | {15: (unbroken[15][0], 1.01)})
    assert not demo.compare(unbroken, killed, {step: resumed[step] for step in range(11, 20)})
    assert not demo.compare(unbroken, killed, unbroken)  # It started again and did not resume.
