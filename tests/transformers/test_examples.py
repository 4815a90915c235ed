import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import deepspeed
import pytest

from tests.support.ranks import free_port, run_processes
from tests.transformers.jobs import forget_accelerate

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    runpy.run_path(ROOT / "examples/demo_corpus.py")["write_corpus"](folder / "corpus")
    return folder


def example(folder, name, *arguments):
    os.chdir(folder)
    forget_accelerate()
    return runpy.run_path(ROOT / "examples" / name)["main"]([*map(str, arguments)])


def trainer_losses(folder, flag, config):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Its JIT build takes a minute.
    options = [
        "--use_cpu",
        "--logging_steps=1",
        "--save_steps=2",
        "--lr_scheduler_type=constant",
        "--learning_rate=0.01",
    ]
    runs = [
        example(
            folder,
            "trainer_train.py",
            *options,
            flag,
            ROOT / "configs" / config,
            "--output_dir",
            f"{config}-{name}",
            "--max_steps",
            steps,
        )
        for name, steps in (("unbroken", 5), ("broken", 2), ("broken", 5))
    ]
    return [[entry["loss"] for entry in run.state.log_history if "loss" in entry] for run in runs]


@pytest.mark.parametrize(
    ("flag", "config"), [("--samestep", "trainer.json"), ("--deepspeed", "trainer_deepspeed.json")]
)
def test_the_trainer_example_learns_and_goes_on_bit_for_bit(folder, flag, config):
    unbroken, stopped, resumed = run_processes(2, trainer_losses, folder, flag, config)[0]
    assert (len(stopped), resumed) == (2, unbroken)
    assert unbroken[-1] < unbroken[0]


def accelerate_losses(folder):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return [
        example(folder, "accelerate_train.py", "--save-every=2", "--output", name, "--steps", steps)[1]
        for name, steps in (("unbroken", 5), ("broken", 3))
    ]


def test_the_accelerate_example_learns_and_goes_on_under_the_launcher(folder):
    unbroken, _ = run_processes(2, accelerate_losses, folder)[0]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={free_port()}"]
    job = ["--config_file", ROOT / "configs/accelerate.yaml", ROOT / "examples/accelerate_train.py"]
    output = subprocess.check_output(
        [*launcher, *job, "--output=broken", "--steps=5"],
        cwd=folder,
        env=os.environ | {"ACCELERATE_USE_CPU": "true"},
        text=True,
        timeout=600,
    )
    resumed = re.findall(r"step (\d+):.*loss (\S+)", output)
    assert resumed == [(str(step), f"{unbroken[step]:.4f}") for step in (3, 4, 5)]
    assert unbroken[5] < unbroken[1]


def fsdp_state(folder, name, steps):
    return example(folder, "fsdp_train.py", "--save-every=2", "--output", name, "--steps", steps)


def test_the_fsdp_example_goes_on_on_other_ranks(folder):
    run_processes(2, fsdp_state, folder, "fsdp", 3)
    assert run_processes(1, fsdp_state, folder, "fsdp", 1)[0]["position"] == 24, "it starts at the checkpoint"
