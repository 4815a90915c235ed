"""A new framework is one package and one entry point."""

import json
import subprocess
import sys

import pytest

from samestep import StateError
from tests.cli.support import numbers, shown
from tests.hooks import toy


def test_the_commands_follow_a_framework_from_another_package(cli, install, tmp_path):
    document = {"toy_batch": 8, "samestep": numbers(tmp_path)}
    (folder := tmp_path / "run").mkdir()
    steps = toy.train(document, folder, 3) + toy.train(document, folder, 9)
    assert "is not a checkpoint" in cli.error("state", folder)

    install("tests.hooks.toy:FRAMEWORK")
    state = cli.json("state", folder)
    assert (state["framework"], state["step"], state["position"]) == ("Toy", 9, 72)
    for flags in [], ["--checkpoint", folder]:
        assert shown(cli.json("show", document, "--step", "1-9", *flags)) == steps
    words = "show", document["samestep"], "--step", "1-9", "--global-batch-size", 8, "--framework", "toy"
    assert shown(cli.json(*words)) == steps
    assert "resumes after step 9, at position 72" in cli.text("check", document, "--ranks", 2, "--checkpoint", folder)


def test_training_and_check_agree_on_a_checkpoint_without_a_data_state(cli, install, tmp_path):
    install("tests.hooks.toy:FRAMEWORK")
    document = {"toy_batch": 8, "samestep": numbers(tmp_path)}
    steps = toy.train(document, tmp_path, 4)
    (tmp_path / "toy.json").write_text(json.dumps({"step": 2}))
    flags = "--ranks", 1, "--checkpoint", tmp_path
    with pytest.raises(StateError, match="start_position") as refused:
        toy.train(document, tmp_path, 4)
    assert str(refused.value) in cli.error("check", document, *flags)

    document["samestep"]["start_position"] = 16
    assert '"start_position" 16' in cli.text("check", document, *flags)
    assert toy.train(document, tmp_path, 4) == steps[2:]
    assert "resumes after step 4, at position 32" in cli.text("check", document, *flags), "a saved state comes first"


@pytest.mark.parametrize("target", ["tests.hooks.toy:Toy", "no_such_module:FRAMEWORK"])
def test_a_broken_entry_point_names_its_package(cli, install, tmp_path, target):
    install(target)
    assert "package 'toy-trainer' is broken" in cli.error("state", tmp_path)


def test_only_a_framework_that_builds_loaders_can_be_named(cli, capsys):
    assert "script builds the loader" in cli.error("check", {}, "--ranks", 1, "--framework", "accelerate")
    with pytest.raises(SystemExit, match="2"):
        cli("check", {}, "--ranks", 1, "--framework", "toy")
    assert "deepspeed, lightning, megatron, trainer" in capsys.readouterr().err


def test_the_descriptions_load_no_large_library():
    code = "import sys, samestep.hooks.framework as f; print(*f.frameworks(), '|', *sys.modules)"
    names, modules = subprocess.check_output([sys.executable, "-c", code], text=True).split("|")
    assert names.split() == ["trainer", "accelerate", "deepspeed", "lightning", "megatron"]
    assert not {"numpy", "torch", "pyarrow", "accelerate", "deepspeed", "megatron", "transformers"} & {*modules.split()}
