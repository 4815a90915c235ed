"""Tells a passing read error from a lasting one, and words the lasting ones."""

import re
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from samestep.errors import DataError

_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_NETWORK_LIBRARIES = ("aiohttp", "botocore", "http", "httpcore", "httpx", "urllib3")
_FIRST_PAUSE, _LONGEST_PAUSE, _NAP = 0.2, 30.0, 0.1

T = TypeVar("T")


class Damaged(DataError):
    """The content of a file is damaged. This is the only kind of error that `skip_bad_units` may skip."""


def retrying(function: Callable[[], T], retries: int, tick: Callable[[], None] = lambda: None) -> T:
    """Call `function`, and again up to `retries` times after a transient error. `tick` is called during the pauses."""
    for attempt in range(retries):
        try:
            return function()
        except Exception as error:
            if not is_passing(error):
                raise
        back_off(attempt, tick)
    return function()


def is_passing(error: BaseException) -> bool:
    """Whether trying again may help: the error, or one that led to it, comes from I/O."""
    for cause in _causes(error):
        if isinstance(cause, _LASTING):
            return False
        if isinstance(cause, OSError) or type(cause).__module__.partition(".")[0].rstrip("2") in _NETWORK_LIBRARIES:
            return True
    return False


def back_off(attempt: int, tick: Callable[[], None] = lambda: None) -> None:
    """Pause before retry number `attempt`, counted from 0, and call `tick` meanwhile."""
    until = time.monotonic() + min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE)
    while time.monotonic() < until:
        time.sleep(_NAP)
        tick()


def read_error(place: str, error: BaseException, remedy: str) -> DataError:
    """An error that keeps the original traceback as text, since it may be raised in another process."""
    details = "".join(traceback.format_exception(error))
    return DataError(public(f"Cannot read {place}: {type(error).__name__}: {error}\n{remedy}\n\n{details}"))


def public(text: str) -> str:
    """Text whose URLs have lost their passwords and query strings."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?:https?|ftp)://[^\s'\"?]*)\?(?:(?!::)[^\s'\"])*", r"\1", text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):
        if error is not None:
            yield error
            error = error.__cause__
