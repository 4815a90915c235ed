"""The commands around a revision, and around a fresh start of the data."""

import pytest

from tests.cli.support import deepspeed_config, numbers, shown, train, write_rows
from tests.hooks import toy
from tests.state import test_golden as golden


@pytest.fixture
def before(tmp_path):
    """A section, and the steps and states of three steps. Then one file is withdrawn, and another is added."""
    section = numbers(tmp_path, repeat=True)
    steps, states = train(section, [6] * 3)
    (tmp_path / "a.jsonl").unlink()
    write_rows(tmp_path / "d.jsonl", ({"number": number, "labels": 0} for number in range(50, 60)))
    return section, steps, states


def test_check_prints_the_line_that_is_missing_and_then_what_the_revision_does(cli, before):
    section, _, states = before
    flags, changes = ("--ranks", 2, "--checkpoint", states[-1]), ["new: 'd.jsonl'", "gone: 'a.jsonl'"]
    refusal = cli.error("check", deepspeed_config(section), *flags)
    assert all(each in refusal for each in [*changes, '"revise_at": 18'])
    section |= {"revise_at": 18, "seed": 3}
    listed = cli.text("check", deepspeed_config(section), *flags).split("The revision at position 18:")[1]
    assert all(each in listed for each in [*changes, "seed was 0 and is now 3"])

    later = train(section, [6], states[-1])[1][-1]
    assert cli.json("check", deepspeed_config(section), "--ranks", 2, "--checkpoint", later)["revision"] is None
    listed = cli.text("state", later).split("Revision at position 18, after step 3:")[1]
    assert all(each in listed for each in changes)


def test_show_is_right_after_a_revision_or_says_what_it_needs(cli, before):
    section, _, states = before
    config = deepspeed_config(section := section | {"revise_at": 18})
    steps, later = train(section, [6] * 4, states[-1])
    assert shown(cli.json("show", config, "--step", "4-7", "--checkpoint", states[-1])) == steps
    assert shown(cli.json("show", config, "--step", "6-7", "--checkpoint", later[1])) == steps[2:]

    flags = "--checkpoint", later[-1]
    needs = 'a checkpoint from step 3 to step 5, and the config with "revise_at": 18'
    assert needs in cli.error("show", config, "--step", 6, *flags)
    assert "the config from before the first revision" in cli.error("show", config, "--step", 2, *flags)
    assert cli.json("show", config, "--step", 2, "--range-only", *flags)["skip"] == [[6, 12]]
    assert "need a checkpoint from there on" in cli.error("show", config, "--step", 6)


def test_a_removed_source_is_listed_and_its_files_are_not_needed(cli, tmp_path):
    section = numbers(tmp_path, repeat=True)
    section["data"]["old"] = write_rows(tmp_path / "old.jsonl", [{"number": 99, "labels": 0}] * 30)
    state = train(section, [6])[1][-1]
    (tmp_path / "old.jsonl").unlink()
    del section["data"]["old"]
    section["revise_at"] = 6
    assert "'old' is removed" in cli.text("check", deepspeed_config(section), "--ranks", 1, "--checkpoint", state)
    sources = cli.json("state", train(section, [6], state)[1][-1])["sources"]
    assert [(each["removed"], each["samples"]) for each in sources] == [(False, 9), (True, 3)]


def test_the_commands_follow_a_fresh_start(cli, install, tmp_path):
    install("tests.hooks.toy:FRAMEWORK")
    document, flags = {"toy_batch": 8, "samestep": numbers(tmp_path)}, ("--checkpoint", tmp_path)
    toy.train(document, tmp_path, 3)
    document["samestep"]["seed"] = 1
    assert '"afresh_at_step": 3' in cli.error("check", document, "--ranks", 1, *flags)
    document["samestep"]["afresh_at_step"] = 3
    assert "starts afresh after step 3" in cli.text("check", document, "--ranks", 1, *flags)
    assert "the config that was in force then" in cli.error("show", document, "--step", 3, *flags)
    assert "Pass --checkpoint" in cli.error("show", document, "--step", 4)
    expected = shown(cli.json("show", document, "--step", "4-8", *flags))
    assert shown(cli.json("show", document["samestep"], "--step", "4-8", *flags)) == expected
    stale = document | {"samestep": document["samestep"] | {"revise_at": 8}}
    assert "Remove revise_at" in cli.error("check", stale, "--ranks", 1, *flags)
    assert toy.train(document, tmp_path, 6) + toy.train(document, tmp_path, 8) == expected
    assert shown(cli.json("show", document, "--step", "4-8", *flags)) == expected


def test_check_tells_a_run_of_format_1_how_to_move_to_the_present_order(cli):
    section = {"data": {"web": {"path": "json", "data_files": str(golden.GOLDEN / "part*.jsonl")}}, **golden.SMALL}
    flags = "--ranks", 1, "--checkpoint", golden.recorded(golden.FORMAT_1)["json"]["state"]
    assert 'To leave that order, add "revise_at": 21' in cli.text("check", deepspeed_config(section), *flags)
    revised = cli.text("check", deepspeed_config(section | {"revise_at": 21}), *flags)
    assert "The revision at position 21" in revised and "To leave that order" not in revised
