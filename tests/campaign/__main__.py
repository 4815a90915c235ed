"""The long runs behind docs/scale.md. Each prints what it found, and exits non-zero on a fault."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

import tests.conftest  # noqa: F401  (It sets the environment, which torch and datasets read on import.)


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    kills = commands.add_parser("kills", help="kill and restart seeded runs")
    kills.add_argument("--runs", type=int, default=200)
    kills.add_argument("--first-seed", type=int, default=0)
    soak = commands.add_parser("soak", help="watch memory and descriptors over a long run")
    soak.add_argument("--batches", type=int, default=1_000_000)
    commands.add_parser("hosts", help="run across two network namespaces (needs root and iproute2)")
    ranks = commands.add_parser("ranks", help="measure the exchange on many ranks")
    ranks.add_argument("sizes", type=int, nargs="+", metavar="RANKS")
    options = vars(parser.parse_args())
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # torch prints a C++ stack for every lost connection.
    with tempfile.TemporaryDirectory() as folder:
        import_module(f"tests.campaign.{options.pop('command')}").main(Path(folder), **options)


main()
