"""`samestep run --config` with scripts that have no DeepSpeed config file."""

import json
import os
from pathlib import Path

import pytest
import transformers.trainer  # noqa: F401  The ranks then start with it.
from torch.utils.data import DataLoader

from samestep import ConfigError, Topology
from samestep.cli import main
from samestep.config.build import build_loader
from samestep.config.model import parse_config
from samestep.hooks.switch import Switch
from tests.support.chat import write_jsonl
from tests.support.kills import run_killed, take_notes
from tests.support.ranks import run_processes
from tests.support.tokenizers import words

SCRIPTS = Path(__file__).parent / "scripts"
ROWS = [{"input_ids": [n, n + 1]} for n in range(24)]


def run(folder, script, *flags):
    os.chdir(folder)
    assert main(["run", "--config", "../config.json", str(SCRIPTS / script), *flags]) == 0


def refused(folder, message, *words):
    with pytest.raises(ConfigError, match=message):
        run(folder, *words)


def job(folder, with_data):
    """The job's folder and its options, which are in the file beside that folder."""
    section = {"seed": 7}
    if with_data:
        names = [f"w{number}" for number in range(40)]
        tokenizer = words(names, eos_token="<end>")
        tokenizer.pad_token = "<end>"
        tokenizer.save_pretrained(folder / "tokenizer")
        entry = write_jsonl(folder / "texts.jsonl", [{"text": " ".join(names[n : n + 1 + n % 7])} for n in range(30)])
        section |= {"data": {"texts": entry}, "tokenizer": str(folder / "tokenizer"), "pack": {"seq_length": 4}}
    (folder / "config.json").write_text(json.dumps(section))
    (folder / "job").mkdir()
    return folder / "job", section


def unbroken(section, data):
    config = parse_config(section | {"repeat": True})
    loader = build_loader(config, data, micro_batch_size=6, grad_accum_steps=1, topology=Topology(0, 1))
    return [(step, sorted(map(list, batch))) for step, batch in zip(range(8), map(tokens, loader), strict=False)]


def tokens(batch):
    ids = batch["input_ids"]
    return zip(*(each.tolist() for each in ids), strict=True) if isinstance(ids, list) else ids.tolist()


CASES = {
    "Trainer": (["with_trainer.py"], False, ROWS),
    "TRL": (["with_trainer.py", "--trl"], True, None),
    "Accelerate": (["with_accelerate.py"], False, DataLoader(ROWS, 6, shuffle=True)),
    "Accelerate with data": (["with_accelerate.py"], True, None),
    "DeepSpeed": (["with_deepspeed.py"], False, ROWS),
}


@pytest.mark.parametrize("case", CASES)
def test_a_killed_script_goes_on_with_the_same_steps_on_other_ranks(tmp_path, case):
    command, with_data, data = CASES[case]
    folder, section = job(tmp_path, with_data)
    expected = unbroken(section, data)
    run_killed(2, run, folder, *command, "--kill")
    assert take_notes(folder / "notes") == dict(expected[:5])
    run_processes(1, run, folder, *command)
    assert take_notes(folder / "notes") == dict(expected[3:])


def test_an_accelerate_script_that_would_lose_or_repeat_samples_is_refused(tmp_path):
    folder, _ = job(tmp_path, False)
    run_processes(1, refused, folder, "trains on other batches", "with_accelerate.py", "--evaluation-first")
    run_processes(1, refused, folder, "taken 7 batches", "with_accelerate.py", "--skip-by-hand")
    (folder / "out").mkdir()
    run_processes(1, refused, folder, "loaded no data state", "with_accelerate.py", "--weights-only")


def test_a_script_that_reaches_no_framework_is_refused(tmp_path):
    folder, _ = job(tmp_path, False)
    (script := tmp_path / "script.py").write_text("pass")
    run_processes(1, refused, folder, "--config applies to a Trainer", script)


def test_two_configs_must_agree(tmp_path):
    job(tmp_path, False)
    switch = Switch(tmp_path / "config.json")
    assert switch.with_section({"samestep": {"seed": 7}})["samestep"].seed == 7
    with pytest.raises(ConfigError, match="Keep one"):
        switch.with_section({"samestep": {"seed": 8}})


def test_a_missing_config_is_reported_before_the_script_starts(cli):
    assert "There is no config at 'none.json'" in cli.error("run", "--config", "none.json", __file__)
