"""configs/pretrain.json: raw text, a .bin corpus and a capped source, under DeepSpeed and Megatron, as planned."""

import contextlib
import io
import json
import math
import os
import re
import runpy
import sys

import pytest

from examples.demo_corpus import write_corpus
from samestep.cli import main
from samestep.megatron.saved import read_state
from tests.deepspeed import jobs  # noqa: F401  It spares the ranks a JIT build.
from tests.megatron.launch import ROOT
from tests.megatron.test_validation import logged
from tests.support.ranks import run_processes

CONFIG, STEPS = ROOT / "configs/pretrain.json", 10


@pytest.fixture(scope="module")
def planned(megatron):
    write_corpus(megatron.cwd / "corpus")
    with contextlib.chdir(megatron.cwd), contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", str(CONFIG), "--steps", str(STEPS), "--json"]) == 0
    passes = {name: source["passes"] for name, source in json.loads(output.getvalue())["sources"].items()}
    assert passes["zen"] == 2
    return passes


def check(planned, passes, training, validation):
    assert passes == pytest.approx(planned, rel=0.03)
    for losses in (training, validation):
        assert all(3 < losses[name] < math.log(512) + 0.2 for name in planned)
        assert len({losses[name] for name in planned}) == 3


def deepspeed_example(folder):
    os.chdir(folder)
    sys.argv = ["", f"--deepspeed_config={CONFIG}", f"--steps={STEPS}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        loader = runpy.run_path(str(ROOT / "examples/deepspeed_train.py"))["loader"]
    return output.getvalue(), loader.stats()


def test_deepspeed_logs_each_sources_losses_and_makes_the_planned_passes(megatron, planned):
    output, stats = run_processes(1, deepspeed_example, megatron.cwd)[0]
    lines = [re.search(f"^{kind} loss: (.*)", output, re.MULTILINE)[1].split() for kind in ("training", "validation")]
    losses = [dict(zip(words[::2], map(float, words[1::2]), strict=True)) for words in lines]
    check(planned, {name: stats[f"{name}/passes"] for name in planned}, *losses)


def test_megatron_logs_each_sources_losses_and_makes_the_planned_passes(megatron, planned, tmp_path):
    flags = f"--samestep-config {CONFIG} --seq-length 64 --global-batch-size 12 --train-iters {STEPS} --num-layers 1"
    log = megatron.pretrain(f"{flags} --eval-iters 1 --eval-interval 20 --save {tmp_path} --save-interval {STEPS}").log
    passes = {source["name"]: source["passes"] for source in read_state(tmp_path)["sources"]}
    check(planned, passes, logged(log, "training loss per source"), logged(log, "on validation set"))
