"""The Megatron guide: raw text, a .bin corpus and a capped source, as planned, and then with other weights."""

import json
import math
import shlex
from pathlib import Path

import pytest

from samestep.megatron.saved import read_state
from tests.megatron.launch import ROOT
from tests.megatron.test_validation import logged
from tests.support.guides import follow, samestep

# The guide's arguments follow those of the small model, so these put that model's back.
SMALL = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 64"


def run(megatron, launch):
    assert launch.script == ROOT / "examples/megatron_pretrain.py"
    log = megatron.pretrain(f"{shlex.join(launch.arguments)} {SMALL}", ranks=launch.ranks, without=["--vocab-size"]).log
    return log, {source["name"]: source for source in read_state(Path("checkpoints/megatron"))["sources"]}


def test_the_guide_makes_the_planned_passes_and_resumes_with_other_weights_and_another_layout(megatron, monkeypatch):
    monkeypatch.chdir(megatron.cwd)
    guide = follow("guide-megatron.md")
    log, before = run(megatron, next(guide))
    planned = json.loads(samestep(["plan", "megatron-run.json", "--steps", "10", "--json"])[1])["sources"]
    assert planned["zen"]["passes"] == 2
    for name, source in planned.items():
        assert before[name]["passes"] == pytest.approx(source["passes"], rel=0.03)
    for losses in (logged(log, "training loss per source"), logged(log, "validation loss at iteration 10")):
        assert all(3 < losses[name] < math.log(512) + 0.5 for name in planned)
        assert len({losses[name] for name in planned}) == 3

    _, after = run(megatron, next(guide))
    taken = {name: after[name]["samples"] - before[name]["samples"] for name in planned}
    assert taken == {"code": pytest.approx(90, abs=2), "prose": pytest.approx(30, abs=2), "zen": 0}
    assert list(guide) == []
