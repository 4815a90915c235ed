"""`plan` against what a loader then really does."""

import json
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep import Topology
from samestep.config.build import build_loader
from samestep.config.model import parse_config
from samestep.feeds.stream import estimates
from tests.cli.support import deepspeed_config, write_rows

RARE = "<b>&$rare$\uffff"


def loader_of(section, state=None):
    options = {"micro_batch_size": 1, "grad_accum_steps": 1, "topology": Topology.simulated(0, 1)}
    loader = build_loader(parse_config(section), None, collate_fn=list, **options)
    if state:
        loader.load_state_dict(state)
    return loader


def take(loader, samples):
    batches = iter(loader)
    for _ in range(samples):
        next(batches)
    return loader.stats()


def source(folder, name, rows, **keys):
    return write_rows(folder / f"{name}.jsonl", ({"input_ids": [1] * (3 + n % 5)} for n in range(rows))) | keys


@pytest.fixture
def section(tmp_path):
    data = {
        "web": source(tmp_path, "web", 1000, weight="size", holdout=50),
        RARE: source(tmp_path, "rare", 100, weight={"0": 0.5, "800 tokens": 1}, max_passes=2),
    }
    return {"data": data, "pack": {"seq_length": 8}, "repeat": True, "lanes": 4, "shuffle_buffer": 128}


def test_it_predicts_the_passes_and_the_cap_under_a_schedule_and_skips(cli, section, tmp_path):
    section |= {"skip": [[10, 40]]}
    config = deepspeed_config(section | {"batch_size_schedule": {"0": 2, "100": 4}}, batch=2)
    plan = cli.json("plan", config, "--steps", 300, "--plot", tmp_path / "mix.svg")
    web, rare = plan["sources"]["web"], plan["sources"][RARE]
    assert (web["rows"], rare["tokens"]) == (950, 500)
    with loader_of(section) as loader:
        stats = take(loader, 50 * 2 + 250 * 4)
        (capped_at,) = (each["capped"]["index"] for each in loader.state_dict()["sources"] if each["capped"])
    assert web["passes"] == pytest.approx(stats["web/passes"], 0.005) and rare["passes"] == 2
    assert rare["cap_step"] == pytest.approx(50 + (capped_at - 30 - 100) / 4 + 1, abs=1.5)
    assert web["samples_to_come"] + rare["samples_to_come"] == pytest.approx(1100, abs=1)
    assert plan["phases"][-1] == {"step": rare["cap_step"], "shares": {RARE: 0, "web": 1}}
    assert "<b>&$rare$\\uffff" in [each.text for each in ElementTree.parse(tmp_path / "mix.svg").iter()]
    assert "reaches its max_passes of 2" in cli.text("plan", config, "--steps", 300, "--exact")


def test_it_goes_on_from_a_checkpoint_through_a_revision(cli, section, tmp_path):
    with loader_of(section) as loader:
        take(loader, 400)
        (tmp_path / "state.json").write_text(json.dumps(state := loader.state_dict()))
    source(tmp_path, "web2", 600)
    section["data"]["web"]["data_files"] = str(tmp_path / "web*.jsonl")
    section["revise_at"] = 400
    plan = cli.json("plan", section, "--steps", 1600, "--checkpoint", tmp_path / "state.json")
    with loader_of(section, state) as loader:
        assert plan["sources"]["web"]["passes"] == pytest.approx(take(loader, 1200)["web/passes"], 0.03)
    assert plan["sources"][RARE]["is_capped_already"]


def test_it_says_when_all_sources_run_out(cli, section):
    section["data"]["web"]["max_passes"] = 1
    words = "plan", section, "--steps", 500, "--global-batch-size", 4
    assert "The data ends at step 18" in cli.text(*words)
    for each in cli.json(*words)["sources"].values():
        assert each["tokens_to_come"] == pytest.approx(each["tokens"] * each["max_passes"])


def test_a_source_whose_weight_has_ended_gives_nothing_more(cli, tmp_path):
    data = {"a": source(tmp_path, "a", 100, weight={"0": 0.3, "10": 0}), "b": source(tmp_path, "b", 100, weight=1)}
    with loader_of(section := {"data": data, "repeat": True}) as loader:
        take(loader, 20)
        (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    plan = cli.json("plan", section, "--steps", 100, "--checkpoint", tmp_path / "state.json")
    assert plan["sources"]["a"]["samples_to_come"] == 0


def test_the_padding_of_best_fit_follows_a_sources_share(cli, tmp_path):
    data = {"a": source(tmp_path, "a", 3000, weight=1, max_passes=1), "b": source(tmp_path, "b", 10, weight=999)}
    section = {"data": data, "pack": {"seq_length": 128, "method": "best_fit"}, "repeat": True}
    with loader_of(section) as loader:
        planner = loader.planner()
        while not planner.rounds[0].next.pass_index:
            planner.skim_round(0)
    plan = cli.json("plan", section, "--steps", 1, "--global-batch-size", 1)
    assert plan["sources"]["a"]["samples"] == pytest.approx(planner.rounds[0].complete, 0.03)


def test_a_size_weight_is_estimated_once(cli, section, monkeypatch):
    estimated, estimate = [], estimates._estimate
    monkeypatch.setattr(estimates, "_estimate", lambda sizer: estimated.append(sizer.reading.name) or estimate(sizer))
    cli.json("plan", section, "--steps", 5, "--global-batch-size", 4)
    assert sorted(estimated) == [RARE, "web"]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("kind", ["json", "parquet", "csv"])
def test_stats_gives_the_share_of_the_first_pass_but_the_epoch_stays_0(tmp_path, kind, shuffle):
    for number, rows in enumerate([1500, 300, 200]):
        texts, path = [f"{n:05} " * (20 + n % 5) for n in range(rows)], tmp_path / f"{number}.{kind}"
        if kind == "parquet":
            pq.write_table(pa.table({"text": texts}), path, 500)
        elif kind == "csv":
            path.write_text("\n".join(["text", *texts]))
        else:
            write_rows(path, ({"text": text} for text in texts))
    data = {"web": {"path": kind, "data_files": str(tmp_path / f"?.{kind}")}}
    with loader_of({"data": data, "lanes": 4, "shuffle_buffer": 64, "shuffle": shuffle}) as loader:
        for samples, done in [(20, 0.01), (480, 0.25), (1000, 0.75)]:
            assert take(loader, samples)["data/passes"] == pytest.approx(done, abs=0.03)
            assert loader.fractional_epoch == 0
