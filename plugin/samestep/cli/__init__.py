"""The `samestep` command."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and give its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="samestep", description="The data path for large training runs.")
    # Launchers put this before everything else. It belongs to the script.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "run",
        help="run an unchanged training script with the plugin on",
        description='Run an unchanged script. The "samestep" section of its DeepSpeed config turns the plugin on. '
        "Start it as `deepspeed --module samestep run train.py ...` or `torchrun ... -m samestep run train.py ...`.",
    )
    command.add_argument("script", help="the training script")
    command.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="the script's own arguments")
    options = parser.parse_args(words)

    from samestep.run import run

    start = words.index("run")
    # Taken from the words themselves, because argparse drops a "--".
    run(options.script, words[:start] + words[words.index(options.script, start + 1) + 1 :])
    return 0
