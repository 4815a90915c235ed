"""Sorts read errors by their cause, which decides whether they are retried or skipped, and what the remedy is."""

import enum
import errno
import itertools
import random
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from samestep.errors import Damaged, DataError
from samestep.runtime.progress import tick


class Cause(enum.Enum):
    """Why a read has failed."""

    DAMAGE = enum.auto()
    TRANSIENT = enum.auto()
    UNCLEAR = enum.auto()
    """A request that the server rejects, or a bare OSError of the user's code. Waiting seldom cures these."""
    NO_HOST = enum.auto()
    NO_PERMISSION = enum.auto()
    NO_FILE = enum.auto()
    NO_DESCRIPTORS = enum.auto()
    NO_MEMORY = enum.auto()
    NO_LIBRARY = enum.auto()
    UNKNOWN = enum.auto()


REMEDIES = {
    Cause.TRANSIENT: "The storage or the network is failing. Wait until it works, or raise `read_retries`",
    Cause.NO_HOST: "The host name is unknown. Check its spelling, and the name server",
    Cause.NO_PERMISSION: "Access was refused. Renew the credentials or get permission to read the data",
    Cause.NO_FILE: "A file is missing. Put it back",
    Cause.NO_DESCRIPTORS: "Too many files are open. Raise the limit with `ulimit -n`",
    Cause.NO_MEMORY: "There is not enough memory. Give the job more, or use fewer workers",
    Cause.NO_LIBRARY: "A library is missing. Install it",
}
_CAUSE_OF_STATUS = {
    **dict.fromkeys((401, 403), Cause.NO_PERMISSION),
    **dict.fromkeys((404, 410), Cause.NO_FILE),
    **dict.fromkeys((408, 429, *range(499, 600)), Cause.TRANSIENT),
}
_CAUSE_OF_S3_CODE = {  # S3 sends these with the status 400 or 409.
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "TokenRefreshRequired"), Cause.NO_PERMISSION),
    **dict.fromkeys(("OperationAborted", "RequestTimeout", "Throttling", "ThrottlingException"), Cause.TRANSIENT),
}
_PERMANENT_ERRNOS = (errno.EEXIST, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOSPC, errno.EROFS)
_STORAGE = re.compile(r"fsspec\b|.*\.storage\b")
_NETWORK_LIBRARY = re.compile(
    r"(aiobotocore|aiohttp|azure\.core|botocore|google\.auth|grpc|http|httpcore|httpx|requests|urllib)\d?\b"
)
_BAD_CREDENTIALS = re.compile("Authentication|Credential|RefreshError")
_BAD_SETUP = re.compile(
    "Certificate|CertVerification|Config|Dependency|InvalidU(RL|rl)|OfflineMode|Profile|Region|Schema|TooManyRedirects"
    "|Unsupported|Validation"
)
"""Errors of the network libraries that no waiting cures."""
_DECODER = re.compile(r"_?(bz2|compression|gzip|lzma|PIL|tarfile|zipfile|zlib|zstandard|zstd)\b")
_ARROW_DECODER = re.compile(r"pyarrow\._?(csv|ipc|json|parquet)\b")
_ARROW_CLIENT = re.compile("AWS Error|Azure|google::cloud|HDFS")
_FIRST_PAUSE, _LONGEST_PAUSE, _NAP = 0.2, 30.0, 0.1
_SHORT_RETRIES = 4
"""Three seconds of pauses, in which credentials can be renewed or files closed."""
DEFAULT_RETRIES = 17
"""Their pauses add up to a little over five minutes."""
_LONGEST_ASKED_PAUSE, _JITTER, _SHOWN_PAUSE = 600.0, 0.25, 5.0
_jitter = random.SystemRandom()  # The global generator is seeded alike on all ranks, and belongs to the user.
_showing = threading.Lock()
_retries = ContextVar("retries", default=DEFAULT_RETRIES)
_first_contact = ContextVar("first_contact", default=False)


def cause_of(error: BaseException) -> Cause:
    """The cause of an error. A decoder's error counts as damage only if no other fault led to it."""
    chain = list(_chain(error, with_contexts=True))
    # The innermost error knows best: fsspec, for one, reports a 503 as a missing file.
    if cause := next(filter(None, map(_fault_outside_the_data, reversed(chain))), None):
        # When the Hub fails, `datasets` looks in its cache, and the missing file there becomes the innermost error.
        is_outage = cause is Cause.NO_FILE and any(map(_is_failed_request, chain))
        return Cause.TRANSIENT if is_outage else cause
    return Cause.DAMAGE if any(map(_is_about_content, _chain(error, with_contexts=False))) else Cause.UNKNOWN


def is_damage(error: BaseException) -> bool:
    return cause_of(error) is Cause.DAMAGE


def is_refused_by_arrow(error: BaseException) -> bool:
    """Whether Arrow has refused its input. It often says so with an OSError, as do its clients for remote storage."""
    if type(error) is OSError and error.errno is None and not _ARROW_CLIENT.search(str(error)):
        return any(module.startswith("pyarrow") for module in _modules_passed(error)[-1:])
    return isinstance(error, pa.ArrowInvalid)


@contextmanager
def retry_limit(retries: int) -> Iterator[None]:
    """Sets the limit for code that does not know the loader's settings, such as a single request to a server."""
    token = _retries.set(retries)
    try:
        yield
    finally:
        _retries.reset(token)


@contextmanager
def first_contact() -> Iterator[None]:
    """In this block an unknown host name is taken for a typing error. Later it is an outage of the name server."""
    token = _first_contact.set(True)
    try:
        yield
    finally:
        _first_contact.reset(token)


def retrying[T](function: Callable[[], T], retries: int | None = None) -> T:
    """Call `function`, and again up to `retries` times after a transient error.

    Calls may be nested. An inner one has the outer one's limit by default, and what it gives up on is not tried again.
    """
    retries, attempt = _retries.get() if retries is None else retries, 0
    while True:
        token = _retries.set(retries)
        try:
            return function()
        except Exception as error:
            chain, short = list(_chain(error, with_contexts=True)), min(retries, _SHORT_RETRIES)
            allowed = dict.fromkeys((Cause.UNCLEAR, Cause.NO_PERMISSION, Cause.NO_DESCRIPTORS), short)
            allowed |= {Cause.TRANSIENT: retries, Cause.NO_HOST: short if _first_contact.get() else retries}
            if attempt >= allowed.get(cause_of(error), 0) or any("samestep_retried" in vars(each) for each in chain):
                if attempt:
                    vars(error)["samestep_retried"] = True
                raise
            seconds = max(min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE), *map(_asked_pause, chain))
            # Not the error's text, which may show credentials.
            reason = next((f"status {s}" for s in map(_http_status, chain) if s), type(chain[-1]).__name__)
            del chain
        finally:
            _retries.reset(token)
        attempt += 1
        _pause(seconds * _jitter.uniform(1, 1 + _JITTER), f"samestep: {reason}, retry {attempt} of {retries}")


def _pause(seconds: float, description: str) -> None:
    """Ticks keep the wait from counting as a stall. A long one is shown, so that the job does not seem to hang."""
    start = time.monotonic()
    # Of the many reads that one outage stops, one is shown.
    is_shown = seconds >= _SHOWN_PAUSE and _showing.acquire(blocking=False)
    with ExitStack() as stack:
        if is_shown:
            stack.callback(_showing.release)
            stack.enter_context(tqdm(desc=f"{description} in {seconds:.0f} s", bar_format="{desc}", leave=False))
        while (left := start + seconds - time.monotonic()) > 0:
            time.sleep(min(left, _NAP))
            tick()


def _asked_pause(error: BaseException) -> float:
    """The seconds after which the server wants to be asked again, or 0."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    seconds = 0.0
    with suppress(AttributeError, TypeError, ValueError):
        found = {name.lower(): value.strip() for name, value in headers.items()}
        # The Hub sends `RateLimit: "api";r=0;t=55` with every answer: r requests are left for the next t seconds.
        if used_up := re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", found.get("ratelimit", "")):
            seconds = float(used_up[1])
        if after := found.get("retry-after"):
            is_number = after.replace(".", "", 1).isdecimal()
            seconds = max(
                seconds, float(after) if is_number else parsedate_to_datetime(after).timestamp() - time.time()
            )
    return min(seconds, _LONGEST_ASKED_PAUSE)


def read_error(place: str, error: BaseException, remedy: str) -> DataError:
    """An error that keeps the original traceback as text, since it may be raised in another process.

    `remedy` is for damage and for unknown causes. Every other cause has a remedy of its own.
    """
    if own := REMEDIES.get(cause_of(error)):
        remedy = f"{own}. Then resume from the last checkpoint."
    details = "".join(traceback.format_exception(error))
    return DataError(public(f"Cannot read {place}: {summary(error)}\n{remedy}\n\n{details}"))


def summary(error: BaseException) -> str:
    """An error's type and text. fsspec's text for a failed request is only the URL, so the status is added."""
    text = f"{type(error).__name__}: {error}"
    status = next(filter(None, map(_http_status, _chain(error, with_contexts=True))), None)
    return text if status is None or re.search(rf"\b{status}\b", text) else f"{text} (status {status})"


def public(text: str) -> str:
    """Text whose URLs have lost their passwords and query strings."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?:https?|ftp)://[^\s'\"?]*)\?(?:(?!::)[^\s'\"])*", r"\1", text)


def _chain(error: BaseException, *, with_contexts: bool) -> Iterator[BaseException]:
    """An error and those that led to it, from the outside in."""
    for _ in range(16):
        yield error
        inner, context = error.__cause__, error.__context__
        # If the whole training loop runs inside an `except` block, that block's error is a context too, but no cause.
        if with_contexts and inner is None and context is not None and context.__traceback__:
            is_ours = any(
                frame is context.__traceback__.tb_frame for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            inner = context if is_ours else None
        if inner is None:
            return
        error = inner


def _fault_outside_the_data(error: BaseException) -> Cause | None:
    if status := _http_status(error):
        response = getattr(error, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        return _CAUSE_OF_STATUS.get(status) or _CAUSE_OF_S3_CODE.get(str(code), Cause.UNCLEAR)
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
        return Cause.NO_HOST
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden: ")  # gcsfs keeps no status for a 403.
    if isinstance(error, PermissionError) or _BAD_CREDENTIALS.search(type(error).__name__) or is_forbidden:
        return Cause.NO_PERMISSION
    if _BAD_SETUP.search(type(error).__name__) and (isinstance(error, OSError) or _is_of_the_network(error)):
        return Cause.UNKNOWN
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return Cause.NO_FILE
    if isinstance(error, ImportError):
        return Cause.NO_LIBRARY
    number = getattr(error, "errno", None)
    if number in (errno.EMFILE, errno.ENFILE):
        return Cause.NO_DESCRIPTORS
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return Cause.NO_MEMORY
    if _is_of_the_network(error):
        return Cause.TRANSIENT
    if _is_about_content(error):
        return Cause.NO_MEMORY if re.search("(not enough|out of) memory", str(error)) else None
    if not isinstance(error, OSError) or is_refused_by_arrow(error):
        return None
    if number in _PERMANENT_ERRNOS:
        return Cause.UNCLEAR
    is_of_storage = _ARROW_CLIENT.search(str(error)) or any(map(_STORAGE.match, _modules_passed(error)))
    is_io = number is not None or isinstance(error, ConnectionError | TimeoutError) or is_of_storage
    return Cause.TRANSIENT if is_io else Cause.UNCLEAR


def _is_of_the_network(error: BaseException) -> bool:
    return bool(_NETWORK_LIBRARY.match(type(error).__module__))


def _is_failed_request(error: BaseException) -> bool:
    if status := _http_status(error):
        return _CAUSE_OF_STATUS.get(status) is Cause.TRANSIENT
    return type(error) is ConnectionError and "OfflineMode" not in str(error)


def _is_about_content(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, Damaged | UnicodeDecodeError) or "JSONDecodeError" in kinds:
        return True
    if _DECODER.match(type(error).__module__):
        return True
    # Any code can cause the remaining errors, so they count only where a decoder raises them.
    modules = _modules_passed(error)
    if is_refused_by_arrow(error):
        return any(map(_ARROW_DECODER.match, modules))
    is_plain = type(error) in (EOFError, OSError, SyntaxError) and getattr(error, "errno", None) is None
    return is_plain and any(map(_DECODER.match, modules[-1:]))


def _modules_passed(error: BaseException) -> list[str]:
    """The modules of an error's traceback. The last one has raised it."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def _http_status(error: BaseException) -> int | None:
    """The status of the answer that an error stands for. Every client library keeps it in another place."""
    if type(error).__module__ == "aiohttp.http_exceptions":  # A body that breaks off has the `code` 400 there.
        return None
    found: Iterable[Any]
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        places = itertools.product((error, response), ("status", "status_code", "code"))
        found = (getattr(holder, name, None) for holder, name in places)
    return next((status for status in found if isinstance(status, int) and 300 <= status < 600), None)
