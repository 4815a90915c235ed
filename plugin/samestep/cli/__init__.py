"""The `samestep` command. Each subcommand is a module: `report` gives JSON, and `lines` turns that into text."""

import json
import logging
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path

from samestep.cli.arguments import build_parser
from samestep.cli.terminal import write
from samestep.errors import ConfigError, SamestepError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and give its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    options = build_parser().parse_args(words)
    if options.command == "run":
        return _run_script(options, words)
    try:
        write(_answer(options), sys.stdout)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        return _fail(error, options)
    return 0


def _answer(options: Namespace) -> Iterable[str]:
    with _others_quiet(options.debug):
        command = import_module(f"samestep.cli.{options.command}")
        report = command.report(options)
    return [json.dumps(report, allow_nan=False)] if options.json else list(command.lines(report, options))


@contextmanager
def _others_quiet(debug: bool) -> Iterator[None]:
    """Other libraries would break the JSON with their prints, and log file names as they are."""
    disabled = logging.root.manager.disable
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        if not debug:
            logging.disable()
            warnings.simplefilter("ignore")
        try:
            yield
        finally:
            logging.disable(disabled)


def _fail(error: Exception, options: Namespace) -> int:
    message = str(error).partition("\n\nTraceback (most recent call last)")[0].strip().replace("\n", " ")
    if not isinstance(error, SamestepError):
        message = f"{type(error).__name__}: {message} (--debug shows where this comes from.)"
    if getattr(options, "debug", False):
        write("".join(traceback.format_exception(error)).split("\n"), sys.stderr)
    write([f"samestep {options.command}: {message}"], sys.stderr)
    if getattr(options, "json", False):
        write([json.dumps({"error": message})], sys.stdout)
    return 1


def _run_script(options: Namespace, words: list[str]) -> int:
    from samestep.cli.run import run

    for what, name in ("script", options.script), ("config", options.config):
        if name is not None and not Path(name).is_file():
            usage = "Usage: samestep run [--config FILE] SCRIPT [ARGUMENTS...]"
            return _fail(ConfigError(f"There is no {what} at {name!r}. {usage}"), options)
    # Taken from the words themselves, because argparse drops a "--".
    start = words.index("run")
    run(options.script, words[:start] + words[words.index(options.script, start + 1) + 1 :], options.config)
    return 0
