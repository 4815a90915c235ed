"""A remote file that fetches exactly the bytes that are read."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from fsspec.asyn import sync

from samestep.runtime.faults import retrying
from samestep.runtime.progress import tick
from samestep.runtime.sharing import in_same_reads, shared
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.storage import hub
from samestep_adapters.datasets.storage.clients import client_for, is_on_a_server
from samestep_adapters.datasets.storage.prefetching import Prefetched
from samestep_adapters.datasets.storage.versions import Version

_LEAST_TAIL_BYTES = 1024
_MOST_WHOLE_FILES = 64


class RemoteFile(io.RawIOBase):
    """Each read is one range request, and is retried alone. fsspec's own files read megabytes ahead."""

    def __init__(self, url: str, config: Any, version: Version, whole_files: "WholeFiles", early: Prefetched) -> None:
        assert version.size is not None
        self._url, self._config, self._version, self.size = url, config, version, version.size
        self._whole_files, self._whole = whole_files, whole_files.get(url)
        self._early, self._position, self._held_from, self._held = early, 0, 0, b""
        self.next_request_bytes = self.size
        """The most that fills a buffer. It grows with each request."""
        self.wanted_until = self.size
        """A buffer is filled only a little past this byte, and then in ever larger steps."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def hold(self, start: int, stop: int) -> None:
        """Fetch in one request a range that will be read in many small parts."""
        if not self._held_from <= start <= stop <= self._held_from + len(self._held):
            self._held, self._held_from = self._fetch(start, stop), start

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        data = self._fetch(self._position, stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        most = min(len(buffer), self.next_request_bytes)
        data = self.read(min(most, abs(self.wanted_until - self._position) + _LEAST_TAIL_BYTES))
        self.next_request_bytes = min(2 * self.next_request_bytes, self.size)
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        if stop <= start or self._held_from <= start <= stop <= self._held_from + len(self._held):
            return self._held[start - self._held_from : stop - self._held_from] if start < stop else b""
        fetch = partial(retrying, partial(self._attempt, start, stop))
        if in_same_reads() and is_on_a_server(self._url):
            return shared(f"the bytes {start} to {stop} of {self._url} at {self._version}", fetch)
        return self._early.fetched((self._url, start, stop), fetch)

    def _attempt(self, start: int, stop: int) -> bytes:
        with self._whole_files.lock(self._url):
            self._whole = self._whole or self._whole_files.get(self._url)
            if self._whole:
                return self._whole(start, stop)
            data, version = self._request(start, stop)
            self._version.require(version)
            if len(data) == self.size > stop - start:  # The server ignores ranges.
                self._whole, data = self._whole_files.keep(self._url, data), data[start:stop]
        tick()
        if len(data) != stop - start:
            raise ConnectionError(f"Asked for {stop - start} bytes and got {len(data)}. Has the file changed?")
        return data

    def _request(self, start: int, stop: int) -> tuple[bytes, Version]:
        """A range, and the version that it is from. S3 and HTTP tell that in the answer, which `cat_file` hides."""
        span = f"bytes={start}-{stop - 1}"
        if hub.is_at_commit(self._url):
            return hub.fetch(self._url, span, self._config), self._version
        system, path = client_for(self._url, self._config)
        if hasattr(system, "call_s3"):
            return _from_s3(system, path, span)
        if hasattr(system, "encode_url"):
            return _from_http(system, path, span)
        # File systems without range requests of their own open the file for it, and would read ahead.
        options = {} if system.async_impl else {"cache_type": "none"}
        data = system.cat_file(path, start=start, end=stop, **options)
        return data, current_version(system, path) if self._version.tags else self._version


class WholeFiles:
    """The latest files from a server that ignores ranges, in temporary files. Many lanes may read each of them."""

    def __init__(self) -> None:
        self._files: dict[str, _Copy] = {}
        self._locks: dict[tuple[int, str], threading.Lock] = {}

    def get(self, url: str) -> Callable[[int, int], bytes] | None:
        return self._files.get(url)

    def keep(self, url: str, data: bytes) -> Callable[[int, int], bytes]:
        self._files[url] = copy = _Copy(data)
        for old in list(self._files)[:-_MOST_WHOLE_FILES]:
            self._files.pop(old, None)
        return copy

    def lock(self, url: str) -> Any:
        """Once a server is known to send whole files, a thread waits for another's download of the same file."""
        # A forked worker would inherit a lock that nobody releases.
        return self._locks.setdefault((os.getpid(), url), threading.Lock()) if self._files else nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        return WholeFiles, ()


class _Copy:
    def __init__(self, data: bytes) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(data)
        self._file.flush()

    def __call__(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)


def current_version(system: Any, path: str) -> Version:
    system.invalidate_cache(path)
    return Version.of(system.info(path))


def _from_s3(system: Any, path: str, span: str) -> tuple[bytes, Version]:
    bucket, key, version_id = system.split_path(path)
    options = {"VersionId": version_id} if version_id else {}
    answer = system.call_s3("get_object", Bucket=bucket, Key=key, Range=span, **system.req_kw, **options)

    async def body() -> Any:
        with closing(answer["Body"]) as stream:
            return await stream.read()

    return sync(system.loop, body), Version.of(answer)


def _from_http(system: Any, url: str, span: str) -> tuple[bytes, Version]:
    # A server gives a compressed answer another ETag.
    headers = system.kwargs.get("headers", {}) | {"Range": span, "Accept-Encoding": "identity"}
    options = system.kwargs | {"headers": headers}
    internals.add_http_login(system, url, options)

    async def get() -> tuple[bytes, Version]:
        session = await system.set_session()
        async with session.get(system.encode_url(url), **options) as answer:
            answer.raise_for_status()
            return await answer.read(), Version.of(answer.headers)

    found: tuple[bytes, Version] = sync(system.loop, get)
    return found
