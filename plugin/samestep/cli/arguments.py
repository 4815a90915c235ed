"""The command line's grammar and help. It imports nothing heavy, so that `--help` answers at once."""

import argparse
import re
from collections.abc import Callable
from functools import partial

_CHECKPOINT = "a framework's checkpoint, the folder above it, or a JSON state file"
_CHECK = """\
Before a job is queued: validate the config, open the data and read the first step. Shows the batch sizes, the
files, how well they can be shuffled, which ranks read, and an estimate of the memory per rank. With --checkpoint,
the data is really resumed, and what a revision will do is printed. The exit status is 1 if there is a problem.

examples:
  samestep check ds_config.json --ranks 64 --checkpoint checkpoints
  samestep check megatron.json --ranks 64 --micro-batch-size 4 --global-batch-size 256"""
_SHOW = """\
Print the samples of a step with their source, file and row, and the step's range of the order in the form that
the config's "skip" takes. Steps count from 1, as in the frameworks' logs. Rows count from 0.

A checkpoint knows the batch sizes and skip ranges of all steps before it. A stream is read on from the last
checkpoint before the step, if --checkpoint names the folder that holds them, and else from its beginning.

examples:
  samestep show ds_config.json --step 1200 --checkpoint checkpoints/global_step1000
  samestep show ds_config.json --step 1195-1205 --checkpoint checkpoints --range-only"""
_PLAN = """\
Estimate from a sample how large each source is, and work out what a run takes from it: tokens, passes, and the step
at which it reaches its max_passes. With --checkpoint the plan begins there.

examples:
  samestep plan ds_config.json --steps 100000 --plot mix.svg
  samestep plan megatron.json --steps 100000 --global-batch-size 256 --exact"""
_FIND = """\
Print the steps that train on a row of a file. Steps count from 1, rows from 0. With a folder of checkpoints, the
stream is read again only between those two that have the row between them.

examples:
  samestep find ds_config.json web/0007.parquet 1234 --checkpoint checkpoints
  samestep find ds_config.json web/0007.parquet 1234 --steps 5000"""
_STATE = """\
Print the data state in a checkpoint: step, position, passes, shares and revisions. It needs neither the data nor
the framework, and runs no code from the checkpoint."""
_RUN = """\
Run an unchanged script. The "samestep" section of its DeepSpeed config turns the plugin on, or else --config
does: for Trainer, TRL and Accelerate, and for a DeepSpeed config that the script builds itself.

examples:
  deepspeed --module samestep run train.py --deepspeed_config ds_config.json
  torchrun --nproc-per-node 8 -m samestep run --config data.json train.py"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="samestep",
        description="See and steer what a training run reads.",
        epilog="`samestep COMMAND --help` says more about each command.",
    )
    # Launchers put this before everything else. It belongs to the script.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    add = partial(commands.add_parser, formatter_class=argparse.RawDescriptionHelpFormatter)

    check = add("check", help="test a config, its data and a checkpoint before a job is queued", description=_CHECK)
    _add_job(check, needs_ranks=True)

    show = add("show", help="print the samples of a step, and its range for skipping", description=_SHOW)
    _add_job(show, needs_ranks=False)
    show.add_argument("--step", type=_steps, required=True, metavar="N", help="a step from 1 on, or FIRST-LAST")
    show.add_argument("--range-only", action="store_true", help="print only the range, and open no data")
    show.add_argument("--full", action="store_true", help="do not shorten long texts (--json never does)")
    show.add_argument("--tokenizer", metavar="NAME", help="a hub name or folder, to decode data that holds token ids")

    plan = add("plan", help="estimate each source's size, and its passes in a run", description=_PLAN)
    _add_job(plan, needs_ranks=False)
    plan.add_argument("--steps", type=_at_least(1), required=True, metavar="N", help="the last step of the run")
    plan.add_argument("--exact", action="store_true", help="count all rows, in one process for each core")
    plan.add_argument("--plot", metavar="FILE", help="draw the mix over the run into an SVG file")

    find = add("find", help="print the steps that train on a file's row", description=_FIND)
    _add_job(find, needs_ranks=False)
    find.add_argument("file", metavar="FILE", help="a data file's path, or the end of it")
    find.add_argument("row", metavar="ROW", type=_at_least(0), help="a row of that file, from 0 on")
    find.add_argument("--steps", type=_at_least(1), metavar="N", help="the last step to search, else the checkpoint's")

    state = add("state", help="print the data state in a checkpoint", description=_STATE)
    state.add_argument("checkpoint", metavar="DIR", help=_CHECKPOINT)

    adapters = add("adapters", help="list the installed adapters", description="List the adapters and their packages.")

    for command in (check, show, plan, find, state, adapters):
        output = command.add_argument_group("output")
        output.add_argument("--json", action="store_true", help="print one JSON object")
        output.add_argument("--debug", action="store_true", help="print tracebacks, and the logs of other libraries")

    run = add("run", help="run an unchanged training script with the plugin on", description=_RUN)
    run.add_argument("--config", metavar="FILE", help='a JSON file that holds a "samestep" section, or is one')
    run.add_argument("script", help="the training script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="the script's own arguments")
    return parser


def _add_job(command: argparse.ArgumentParser, *, needs_ranks: bool) -> None:
    command.add_argument("config", metavar="CONFIG", help='a JSON file that holds a "samestep" section, or is one')
    number = partial(command.add_argument, type=_at_least(1), metavar="N")
    number("--ranks", required=needs_ranks, help="data-parallel ranks: GPUs divided by the GPUs that share a model")
    command.add_argument("--checkpoint", metavar="DIR", help=_CHECKPOINT)
    group = command.add_argument_group(
        "what the framework sets", "Needed only where neither CONFIG nor the checkpoint tells."
    )
    number = partial(group.add_argument, type=_at_least(1), metavar="N")
    number("--global-batch-size", help="samples per step, over all ranks")
    number("--micro-batch-size", help="samples per rank and micro-step")
    number("--grad-accum-steps", help="micro-steps per step")
    number("--seed", type=_at_least(0), help="Megatron's --seed, or Trainer's data_seed or seed")
    group.add_argument("--framework", type=_framework, metavar="NAME", help="whose defaults apply, such as megatron")


def _framework(name: str) -> str:
    from importlib.metadata import entry_points

    if name not in (names := entry_points(group="samestep.frameworks").names):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(sorted(names))}, but got {name!r}")
    return name


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} on, but got {text!r}")
        return int(text)

    return number


def _steps(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"expected a step such as 12 or 12-15, counted from 1, but got {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
