"""Finds remote files and their sizes. A request that fails is never taken for a file that is not there."""

import collections
import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from datasets.data_files import resolve_pattern

from samestep.runtime.faults import Cause, cause_of, first_contact, retrying
from samestep.runtime.sharing import in_same_reads, shared, side_by_side
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.storage.clients import client_for, is_on_a_server
from samestep_adapters.datasets.storage.remote_file import WholeFiles
from samestep_adapters.datasets.storage.versions import Version

_LIST_FOLDER_FROM = 16
_PATTERN, _HTTP_PATTERN = re.compile(r"[*?\[]|::"), re.compile(r"[*\[]|::")
_FAILED_REQUEST = (Cause.TRANSIENT, Cause.UNCLEAR, Cause.NO_HOST)
_HTTP = ("http://", "https://")
_current: "ContextVar[Listing | None]" = ContextVar("listing", default=None)


class Listing:
    """What is known of some remote files. Each is asked about once."""

    def __init__(self) -> None:
        self._versions: dict[str, Version] = {}
        self.whole_files = WholeFiles()

    def versions(self, urls: list[str], config: Any) -> list[Version]:
        if new := [url for url in dict.fromkeys(urls) if url not in self._versions]:

            def ask() -> bytes:
                return json.dumps(_versions(new, config)).encode()

            question = f"the versions of {new} under {described(config.storage_options)}"
            is_shared = (self is _current.get() or in_same_reads()) and all(map(is_on_a_server, new))
            answer = shared(question, ask) if is_shared else ask()
            self._versions.update(zip(new, map(Version._make, json.loads(answer)), strict=True))
        return [self._versions[url] for url in urls]


@contextmanager
def one_listing() -> Iterator[None]:
    """All that is opened in this block has the same `current_listing`."""
    token = _current.set(Listing())
    try:
        with first_contact():
            yield
    finally:
        _current.reset(token)


def current_listing() -> Listing:
    return _current.get() or Listing()


def described(options: Any) -> str:
    """Options as text that is the same on all ranks. It holds credentials."""
    return json.dumps(options, default=lambda value: type(value).__name__, skipkeys=True)


def matches(patterns: list[str], config: Any) -> list[list[str]]:
    """The files of each pattern or URL, as `datasets` finds them."""
    urls = [internals.with_storage_options(pattern, config)[0] for pattern in patterns]
    plain = [url for url in urls if not (_HTTP_PATTERN if url.startswith(_HTTP) else _PATTERN).search(url)]
    known = dict(zip(plain, current_listing().versions(plain, config), strict=True))

    def resolve(url: str) -> list[str]:
        try:
            files: list[str] = strictly(partial(resolve_pattern, url, "", download_config=config), url, config)
        except FileNotFoundError as error:
            if cause_of(error) is not Cause.NO_FILE:
                raise
            return []
        return files

    return [[url] if url in known and known[url].size is not None else resolve(url) for url in urls]


def strictly[T](function: Callable[[], T], url: str, config: Any) -> T:
    """`function()`, which lists files at a URL through `datasets`. It is called again if a request fails.

    fsspec passes over a folder that it cannot list, so the files in it would be left out of the run.
    """
    system, _ = client_for(url.rpartition("::")[2], config, as_in_datasets=True)
    system.invalidate_cache()  # It may hold a listing from earlier in this process.

    def attempt() -> T:
        with _raising_hidden_errors(system):
            return function()

    return retrying(attempt)


@contextmanager
def _raising_hidden_errors(system: Any) -> Iterator[None]:
    errors: list[Exception] = []

    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.append(error)
            raise

    def watched(method: Any) -> Any:
        async def call(*arguments: Any, **options: Any) -> Any:
            with noted():
                return await method(*arguments, **options)

        return call if inspect.iscoroutinefunction(method) else noted()(method)

    names = [name for name in ("ls", "info") if not system.async_impl] or ["_ls", "_info"]
    methods = {name: watched(getattr(system, name)) for name in names}
    if hasattr(system, "encode_url"):  # HTTP's own `_exists` gives False for any error status.
        methods["_exists"] = partial(_has_info, methods["_info"])
    own = {name: vars(system)[name] for name in methods if name in vars(system)}
    vars(system).update(methods)
    try:
        yield
    except FileNotFoundError:
        # A refusal counts only if nothing was found: a reader may be allowed a bucket's files, but not the bucket.
        _raise_first(errors, *_FAILED_REQUEST, Cause.NO_PERMISSION, Cause.UNKNOWN)
        raise
    finally:
        for name in methods:
            vars(system).pop(name, None)
        vars(system).update(own)
    _raise_first(errors, *_FAILED_REQUEST)


def _raise_first(errors: list[Exception], *causes: Cause) -> None:
    for error in errors:
        if cause_of(error) in causes:
            raise error from error.__cause__


async def _has_info(info: Any, path: str, **options: Any) -> bool:
    try:
        return bool(await info(path))
    except FileNotFoundError:
        return False


def _versions(urls: list[str], config: Any) -> list[Version]:
    folders = collections.defaultdict(list)
    for url in urls:
        if not url.startswith(_HTTP):
            folders[url.rpartition("/")[0]].append(url)
    # The Hub's file system has listed the folders already, and would copy all of that for each new thread.
    each: Any = map if urls[0].startswith("hf://") else side_by_side
    found: dict[str, Version] = {}
    for listed in each(lambda own: retrying(partial(_in_folder, own, config)), folders.values()):
        found |= listed
    rest = [url for url in urls if url not in found]
    found.update(zip(rest, each(lambda url: retrying(partial(_version, url, config)), rest), strict=True))
    return [found[url] for url in urls]


def _in_folder(urls: list[str], config: Any) -> dict[str, Version]:
    """Nothing for a few files, whose folder may be large."""
    system, path = client_for(urls[0], config)
    parent = path.rpartition("/")[0]
    # A listing from earlier in this process may be out of date. On the Hub a path names its commit.
    if system.protocol != "hf":
        system.invalidate_cache(parent)
    try:
        listing = system.ls(parent, detail=True) if len(urls) >= _LIST_FOLDER_FROM else []
    except OSError as error:
        if cause_of(error) not in (Cause.NO_FILE, Cause.NO_PERMISSION):
            raise
        return {}  # The files themselves may be readable.
    listed = {entry["name"].rpartition("/")[2]: entry for entry in listing if entry["type"] != "directory"}
    return {url: Version.of(listed[name]) for url in urls if (name := url.rpartition("/")[2]) in listed}


def _version(url: str, config: Any) -> Version:
    system, path = client_for(url, config)
    try:
        details = system.info(path)
    except FileNotFoundError as error:
        if cause_of(error) is not Cause.NO_FILE:
            raise
        return Version(None, {})
    return Version(None, {}) if details.get("type") == "directory" else Version.of(details)
