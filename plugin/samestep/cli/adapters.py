"""`samestep adapters`: what is registered, and by which package."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from samestep.cli.terminal import table
from samestep.registry import registrations


def report(options: Namespace) -> dict[str, Any]:
    entries = sorted(registrations(), key=lambda entry: (entry.package, entry.entry_point))
    return {
        "adapters": [
            {
                "package": entry.package,
                "entry_point": entry.entry_point,
                "adapter": type(entry.adapter).__name__,
                "classes": list(entry.adapter.classes),
            }
            for entry in entries
        ]
    }


def lines(report: dict[str, Any], options: Namespace) -> Iterator[str]:
    for (package, point), entries in groupby(
        report["adapters"], lambda entry: (entry["package"], entry["entry_point"])
    ):
        yield f"{point}, from the package {package}"
        claims = [(entry["adapter"], number, name) for entry in entries for number, name in enumerate(entry["classes"])]
        yield from table((("" if number else adapter, name) for adapter, number, name in claims), indent="  ")
