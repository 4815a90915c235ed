"""`find`, and the nearest checkpoint, against the steps of a plain loader."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.support import deepspeed_config, numbers, shown, train, write_rows
from tests.cli.test_plan import loader_of


def steps_with(steps, number, first=1):
    return [step for step, own in enumerate(steps, first) if number in own]


def save(folder, states):
    """As Accelerate does, with one folder for each checkpoint."""
    for state in states:
        (own := folder / f"after_{state['step']}").mkdir(parents=True)
        (own / "samestep_0.json").write_text(json.dumps(state))
    return folder


@pytest.fixture
def run(tmp_path):
    section = numbers(tmp_path, repeat=True, seed=3, skip=[[20, 26]])
    section["data"]["other"] = write_rows(tmp_path / "other.json", ({"number": 100 + n, "labels": 0} for n in range(9)))
    section["data"]["numbers"]["weight"] = 4
    return section, *train(section, [6] * 30)


def test_it_finds_every_pass_and_reads_only_between_the_checkpoints_around_it(cli, run, tmp_path):
    section, steps, states = run
    folder, searched = save(tmp_path / "saved", states[1::2]), 0
    for row in range(0, 23, 4):
        found = cli.json("find", deepspeed_config(section), "b.jsonl", row, "--checkpoint", folder)
        assert found["steps"] == steps_with(steps, 7 + row) != []
        searched += found["searched_samples"]
    assert searched < 6 * 180 / 2
    assert cli.json("find", deepspeed_config(section), "other.json", 2, "--steps", 30)["steps"] == steps_with(
        steps, 102
    )
    report = cli.json("show", deepspeed_config(section), "--step", 12, "--checkpoint", folder)
    assert shown(report) == [steps[11]] and "after_10" in report["read_from"]


def test_it_says_that_a_row_is_skipped_or_does_not_exist(cli, run):
    section = run[0]
    number = next(n for n in train(section | {"skip": []}, [20, 6])[0][1] if 7 <= n < 30)
    config = deepspeed_config(section)
    assert 'left out by "skip"' in cli.text("find", config, "b.jsonl", number - 7, "--steps", 9)
    assert "has 23 rows" in cli.error("find", config, "b.jsonl", 23, "--steps", 9)
    assert "No source has the file" in cli.error("find", config, "d.jsonl", 0, "--steps", 9)


def test_after_a_revision_each_config_answers_for_its_own_steps(cli, run, tmp_path):
    section, steps, states = run
    write_rows(tmp_path / "0.jsonl", ({"number": 200 + n, "labels": 0} for n in range(5)))
    revised = section | {"revise_at": 60}
    later, later_states = train(revised, [6] * 20, states[9])
    folder = save(tmp_path / "saved", [*states[1:10:2], *later_states[3::4]])
    for row in (0, 11):
        found = cli.json("find", deepspeed_config(revised), "b.jsonl", row, "--checkpoint", folder)
        assert (found["first_step"], found["steps"]) == (11, steps_with(later, 7 + row, 11))
    assert shown(cli.json("show", deepspeed_config(revised), "--step", 12, "--checkpoint", folder)) == [later[1]]
    assert "was revised" in cli.error("show", deepspeed_config(revised), "--step", 8, "--checkpoint", folder)
    words = "b.jsonl", 11, "--steps", 10, "--checkpoint", folder
    assert "needs the config that was in force" in cli.error("find", deepspeed_config(revised), *words)
    (tmp_path / "0.jsonl").unlink()
    assert cli.json("find", deepspeed_config(section), *words)["steps"] == steps_with(steps[:10], 18) != []
    assert shown(cli.json("show", deepspeed_config(section), "--step", 8, "--checkpoint", folder)) == [steps[7]]


def test_a_packed_document_spans_steps_in_a_mix_with_a_cap_and_a_holdout(cli, tmp_path):
    rows = [{"input_ids": [n + 1] * (40 if n == 450 else 3)} for n in range(500)]
    data = {
        "web": write_rows(tmp_path / "web.jsonl", rows) | {"holdout": 1},
        "rare": write_rows(tmp_path / "rare.jsonl", [{"input_ids": [0] * 8}] * 20) | {"max_passes": 1},
    }
    section = {"data": data, "pack": {"seq_length": 8}, "repeat": True, "seed": 0, "lanes": 4, "shuffle_buffer": 64}
    with loader_of(section) as loader:
        samples = [set(each.row["input_ids"].tolist()) for each in loader.samples(0, 440)]
    found = cli.json("find", section, "web.jsonl", 450, "--steps", 440, "--global-batch-size", 1)
    assert found["steps"] == steps_with(samples, 451) and len(found["steps"]) >= 10
    (held,) = set(range(1, 501)).difference(*samples)
    assert "is held out" in cli.text("find", section, "web.jsonl", held - 1, "--steps", 1, "--global-batch-size", 1)


def test_a_filtered_row_keeps_its_number_and_is_never_trained_on(cli, tmp_path):

    pq.write_table(pa.table({"number": range(40)}), tmp_path / "a.parquet", 5)
    entry = {"path": "parquet", "data_files": str(tmp_path / "a.parquet"), "filters": [["number", ">", 9]]}
    config = deepspeed_config({"data": {"a": entry}})
    assert "dropped by a filter" in cli.text("find", config, "a.parquet", 9, "--steps", 5)
    (step,) = cli.json("find", config, "a.parquet", 10, "--steps", 5)["steps"]
    assert 10 in shown(cli.json("show", config, "--step", step))[0]
