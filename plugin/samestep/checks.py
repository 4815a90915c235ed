"""Checks of what users hand in: numbers, and JSON documents such as states and configs."""

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from samestep.errors import ConfigError, SamestepError

MAX_DEPTH = 32


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, which must fit NumPy's int64 with room to spare."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) < 2**62:
        raise ConfigError(f"{name} must be a whole number from {minimum} to 2**62 - 1, but is {value!r}.")
    return int(value)


def check_size(document: Any, what: str, max_bytes: int, error: type[SamestepError]) -> None:
    """Refuse a document that is too large or too deep, at a cost bounded by the limit and not by the document."""
    level, size = [document], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, str | bytes | dict | list | tuple) else 1
            if size > max_bytes:
                raise error(f"The {what} is larger than the limit of {max_bytes >> 20} MiB. Is it really a {what}?")
            if isinstance(value, dict):
                below += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                below += value
        if not below:
            return
        level = below
    raise error(f"The {what} is nested deeper than the limit of {MAX_DEPTH} levels. Is it really a {what}?")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the right one."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
