"""Tells a passing read error from a lasting one, and words the lasting ones."""

import re
import time
import traceback
from collections.abc import Callable, Iterator

from samestep.errors import DataError

_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_NETWORK_LIBRARIES = ("aiohttp", "botocore", "http", "httpcore", "httpx", "urllib3")
_FIRST_PAUSE, _LONGEST_PAUSE, _NAP = 0.2, 30.0, 0.1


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
