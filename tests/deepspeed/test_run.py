"""`samestep run` with scripts that do not import samestep."""

import json
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

from samestep import SamestepError
from samestep.cli import main
from tests.deepspeed.jobs import config, order
from tests.support.ranks import free_port, run_processes

PLAIN, TRAINER = (str(Path(__file__).parent / "scripts" / name) for name in ("plain.py", "trainer.py"))


def write_config(folder, ranks, section=True):
    settings = config(gradient_accumulation_steps=6 // ranks, zero_optimization={"stage": 0})
    if not section:
        del settings["samestep"]
    (folder / "config.json").write_text(json.dumps(settings))


def reports(folder, ranks):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def trained_on(folder, ranks):
    return [
        n for batches in zip(*(each["seen"] for each in reports(folder, ranks)), strict=True) for n in chain(*batches)
    ]


def steps(first, last):
    return list(chain(*order([12] * last)[first:]))


def launch(folder, *command):
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def in_rank(folder, *words):
    os.chdir(folder)
    assert main(["run", *words]) == 0


def refused_in_rank(folder, message, *words):
    with pytest.raises(SamestepError, match=message):
        in_rank(folder, *words)


def test_deepspeeds_launcher_runs_an_unchanged_script_that_resumes_on_other_ranks(tmp_path):
    write_config(tmp_path, 1)
    launcher = ["deepspeed.launcher.runner", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--num_gpus=1"]
    script = [PLAIN, "--deepspeed_config", "config.json"]
    launch(tmp_path, *launcher, f"--hostfile={tmp_path / 'none'}", "--module", "samestep", "run", *script, "--steps=5")
    assert reports(tmp_path, 1)[0]["local_rank"] == 0
    assert trained_on(tmp_path, 1) == steps(0, 5)
    write_config(tmp_path, 2)
    run_processes(2, in_rank, tmp_path, *script, "--steps=8")
    assert trained_on(tmp_path, 2) == steps(5, 8)


def test_torchrun_runs_an_unchanged_trainer_script_that_resumes_on_other_ranks(tmp_path):
    write_config(tmp_path, 2)
    launcher = [
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--nproc-per-node=2",
    ]
    launch(tmp_path, *launcher, "-m", "samestep", "run", TRAINER, "Trainer", "config.json")
    assert trained_on(tmp_path, 2) == steps(0, 8)
    write_config(tmp_path, 3)
    run_processes(3, in_rank, tmp_path, TRAINER, "Trainer", "config.json", "checkpoints/checkpoint-5")
    assert trained_on(tmp_path, 3) == steps(5, 8)


@pytest.mark.parametrize("name", ["Seq2SeqTrainer", "OwnArguments"])
def test_subclasses_of_trainer_get_the_plugin(tmp_path, name):
    write_config(tmp_path, 1)
    run_processes(1, in_rank, tmp_path, TRAINER, name, "config.json")
    assert trained_on(tmp_path, 1) == steps(0, 8)


SCRIPTS = [[PLAIN, "--deepspeed_config=config.json", "--steps=8", "--own-loader"], [TRAINER, "OwnLoop", "config.json"]]


@pytest.mark.parametrize("words", SCRIPTS)
def test_training_without_the_plugins_loader_is_an_error(tmp_path, words):
    write_config(tmp_path, 1)
    run_processes(1, refused_in_rank, tmp_path, "without.* samestep's loader", *words)
    write_config(tmp_path, 1, section=False)
    run_processes(1, refused_in_rank, tmp_path, "(training_data|train_dataset).*not switched on", *words)
    assert not (tmp_path / "checkpoints/latest").exists()


STEP = "import torch; torch.optim.SGD([torch.zeros(1)]).step(); open('trained', 'w')"


@pytest.mark.parametrize(
    ("code", "event"), [(STEP, "takes an optimizer step"), ("pass", "has ended"), ("raise SystemExit(0)", "has ended")]
)
def test_a_script_that_never_calls_deepspeed_is_an_error_before_it_trains(tmp_path, code, event):
    (tmp_path / "script.py").write_text(code)
    run_processes(1, refused_in_rank, tmp_path, f"{event}.*not switched on", "script.py")
    assert not (tmp_path / "trained").exists()


def test_a_script_may_build_its_own_loader_or_only_print_its_help(tmp_path):
    (tmp_path / "own.py").write_text(f"import samestep; samestep.Loader([1], 1); {STEP}")
    run_processes(1, in_rank, tmp_path, "own.py")
    assert (tmp_path / "trained").exists()
    (tmp_path / "help.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    command = [sys.executable, "-m", "samestep", "run", "help.py", "--help"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


def test_a_script_starts_as_under_python_with_no_framework_imported(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "assert not {'numpy', 'torch', 'deepspeed', 'transformers'} & set(sys.modules)\n"
        "assert sys.argv[1:] == ['--local_rank=3', '--help', '--', 'run'], sys.argv\n"
        f"assert __file__ == {str(tmp_path / 'script.py')!r}\n"
        "sys.exit(7 if __name__ == '__main__' else 0)\n"
    )
    command = [sys.executable, "-m", "samestep", "--local_rank=3", "run", "script.py", "--help", "--", "run"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 7
