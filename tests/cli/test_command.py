"""What all subcommands share, `adapters`, and `state` on bare states."""

import json
import os
import pickle
import subprocess
import sys
import unicodedata
import zipfile

import pytest
from torch.utils.data import DataLoader

import samestep
from samestep.registry import registrations
from tests.cli.support import deepspeed_config, numbers, train, write_rows

CONTROLS = "\x1b[2J\x07\r\n\x7f\x9b\u202e\u2066\u200f\u2028"


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], text=True, stderr=subprocess.PIPE, **options)


def is_harmless(text):
    return all(c == "\n" or unicodedata.category(c) not in ("Cc", "Cf", "Zl") for c in text)


def test_help_names_every_command_and_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "samestep", "--help", stdout=subprocess.PIPE)
    assert all(f"    {name} " in done.stdout for name in ("check", "show", "state", "adapters", "run"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "samestep.cli" in imported and not imported & {"torch", "numpy", "pyarrow", "pydantic"}


@pytest.mark.parametrize("step", ["0", "-1", "5-3", "five"])
def test_a_step_that_is_no_step_is_a_usage_error(cli, capsys, step):
    with pytest.raises(SystemExit, match="2"):
        cli("show", "config.json", "--step", step)
    assert "counted from 1" in capsys.readouterr().err


def test_missing_files_are_named(cli, tmp_path):
    assert "nowhere.json" in cli.error("check", "nowhere.json", "--ranks", 1)
    assert "no script at 'nowhere.py'" in cli.error("run", "nowhere.py")
    assert "no script at" in cli.error("run", tmp_path)
    assert "does not exist" in cli.error("state", tmp_path / "nowhere")
    assert "is not a checkpoint" in cli.error("state", tmp_path)
    status, _, err = cli("state", tmp_path, "--debug")
    assert status == 1 and "Traceback" in err


def test_control_characters_in_rows_names_and_states_stay_off_the_terminal(cli, corpus, tmp_path):
    entry = write_rows(
        tmp_path / f"a{CONTROLS[4:].replace(chr(10), '')}.jsonl", [{"text": f"\xe9{CONTROLS}", "number": 1}]
    )
    entry["data_files"] = str(tmp_path / "a*.jsonl")
    section = {"data": {f"a{CONTROLS}": entry, "b": entry}, "repeat": True}
    config, state = deepspeed_config(section), train(section, [4])[1][0]
    decoding = deepspeed_config(section | {"tokenizer": str(corpus / "tokenizer")})
    for words in [
        ("show", config, "--step", 1),
        ("show", decoding, "--step", 1),
        ("check", config, "--ranks", 1),
        ("state", state),
        ("state", tmp_path / CONTROLS),
    ]:
        for flags in ([], ["--json"], ["--debug"]):
            _, out, err = cli(*words, *flags)
            assert is_harmless(out + err) and "\\u202e" in out + err
    assert "\xe9\\x1b[2J\\x07\\r\\n\\x7f\\x9b\\u202e" in cli.text("show", decoding, "--step", 1)
    document = cli.json("show", decoding, "--step", 1)["steps"][0]["samples"][0]["documents"][0]
    assert document["text"] == f"\xe9{CONTROLS}<|endoftext|>"


def test_an_ascii_terminal_and_a_closed_pipe_give_no_traceback(tmp_path):
    with samestep.Loader(range(9), 3) as loader:
        (path := tmp_path / "\xe9.json").write_text(json.dumps(loader.state_dict()))
    words = "-m", "samestep", "state", path
    done = python(*words, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "") and "\\xe9.json" in done.stdout
    reading, writing = os.pipe()
    os.close(reading)
    done = python(*words, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_state_gives_position_passes_and_shares(cli, tmp_path):
    section = numbers(tmp_path)
    few = write_rows(tmp_path / "few.jsonl", [{"number": 100 + number, "labels": 0} for number in range(4)])
    section["data"] = {"many": section["data"]["numbers"] | {"weight": 3}, "few": few}
    steps, states = train(section, [8, 8, 24])
    assert sum(number >= 100 for step in steps for number in step) == 10
    report = cli.json("state", states[-1])
    assert (report["kind"], report["step"], report["position"]) == ("Loader", 3, 40)
    text = cli.text("state", states[-1])
    assert "8 from step 1, 24 from step 3" in text
    assert [line.split()[:6] for line in text.splitlines()[-2:]] == [
        ["few", "10", "25.0%", "25.0%", "2.50", "1"],
        ["many", "30", "75.0%", "75.0%", "<1", "3"],
    ]


def test_the_state_of_a_prepared_loader_can_be_read_but_not_replayed(cli):
    with samestep.prepare(DataLoader(range(10), batch_size=2)) as loader:
        next(iter(loader))
        state = loader.state_dict()
    report = cli.json("state", state)
    assert (report["kind"], report["position"], report["batch_size"]) == ("prepare", 2, 2)
    assert "samestep.prepare" in cli.text("state", state)
    assert "script's own sampler" in cli.error("show", {}, "--step", 1, "--checkpoint", state)
    assert "damaged" in cli.error("state", state | {"position": 4})
    assert "no format number" in cli.error("state", {"position": 4})


def test_state_shows_every_loader_in_a_folder_from_accelerate(cli, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    for number in (0, 2, 10):
        with samestep.Loader(range(50), 1) if number else samestep.prepare(DataLoader(range(50))) as loader:
            loader.seek(number)
            (folder / f"samestep_{number}.json").write_text(json.dumps(loader.state_dict()))
    assert [each["position"] for each in cli.json("state", folder)["loaders"]] == [0, 2, 10]
    assert cli.text("state", folder).count("\n\ncheckpoint") == 2
    assert "Pass the file" in cli.error("show", {}, "--step", 1, "--checkpoint", folder)
    (folder / "samestep_2.json").write_text("{}")
    assert "samestep_2.json" in cli.error("state", folder)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_state_unpickles_nothing(cli, tmp_path):
    file = tmp_path / "mp_rank_00_model_states.pt"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(MakesFolder(tmp_path / "unpickled")))
    assert "holds no data state" in cli.error("state", tmp_path)
    assert "pass its folder" in cli.error("state", file)
    assert not (tmp_path / "unpickled").exists()


def test_adapters_lists_an_outside_package_and_names_a_broken_one(cli, tmp_path, monkeypatch, request):
    (info := tmp_path / "acme_data-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-data\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[samestep.adapters]\nacme = acme_cli_adapters:ADAPTERS\n")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(registrations.cache_clear)
    registrations.cache_clear()
    assert "package 'acme-data' is broken" in cli.error("adapters")
    (tmp_path / "acme_cli_adapters.py").write_text(
        "from samestep.registry import Adapter\n"
        "print('a noisy import')\n"
        "class Acme(Adapter):\n    classes = ('acme.Sampler',)\n"
        "ADAPTERS = (Acme(),)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)  # Makes Python look at the folder again.
    first, *others = cli.json("adapters")["adapters"]
    assert first == {"package": "acme-data", "entry_point": "acme", "adapter": "Acme", "classes": ["acme.Sampler"]}
    assert {each["package"] for each in others} == {"samestep"}
    assert "acme, from the package acme-data\n  Acme  acme.Sampler\n" in cli.text("adapters")
