"""Puts text on the terminal. Everything that the command prints goes through `write`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TextIO

# C0, DEL, C1, Unicode's line separators, what changes the direction of the text around it, and what XML forbids.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Highlighted(str):
    """A line that is green on a terminal."""


def write(lines: Iterable[str], stream: TextIO) -> None:
    """Each string becomes one line. Control characters, and those that the stream cannot encode, are escaped."""
    encoding = stream.encoding or "utf-8"
    colours = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for line in lines:
        text = escaped(line).encode(encoding, "backslashreplace").decode(encoding)
        print(f"\x1b[32m{text}\x1b[0m" if colours and isinstance(line, Highlighted) else text, file=stream)
    stream.flush()


def table(rows: Iterable[Sequence[object]], indent: str = "") -> Iterator[str]:
    """Lines whose cells are aligned in columns."""
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    for row in cells:
        yield indent + "  ".join(map(str.ljust, row, widths)).rstrip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
