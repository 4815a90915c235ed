"""A remote file that fetches exactly the bytes that are read."""

import io
import os
from contextlib import closing
from typing import Any

from fsspec.asyn import sync

from samestep.runtime.progress import tick
from samestep_adapters.datasets.storage.versions import Version

_LEAST_TAIL_BYTES = 1024


class RemoteFile(io.RawIOBase):
    """Each read is one range request. fsspec's own files read megabytes ahead, and ask for the size."""

    def __init__(self, system: Any, path: str, version: Version) -> None:
        assert version.size is not None
        self._system, self._path, self._version, self.size = system, path, version, version.size
        self._position, self._held_from, self._held = 0, 0, b""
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
        self._held, self._held_from = self._fetch(start, stop), start

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        data = self._fetch(self._position, stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(min(len(buffer), abs(self.wanted_until - self._position) + _LEAST_TAIL_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        if stop <= start or self._held_from <= start <= stop <= self._held_from + len(self._held):
            return self._held[start - self._held_from : stop - self._held_from] if start < stop else b""
        data, version = self._request(start, stop)
        self._version.require(version)
        tick()
        if len(data) == self.size > stop - start:  # The server ignores ranges.
            self._held, self._held_from = data, 0
            return data[start:stop]
        if len(data) != stop - start:
            raise ConnectionError(f"Asked for {stop - start} bytes and got {len(data)}. Has the file changed?")
        return data

    def _request(self, start: int, stop: int) -> tuple[bytes, Version]:
        """A range, and the version that it is from. S3 and HTTP tell that in the answer, which `cat_file` hides."""
        system, path, span = self._system, self._path, f"bytes={start}-{stop - 1}"
        if hasattr(system, "call_s3"):
            return _from_s3(system, path, span)
        if hasattr(system, "encode_url"):
            return _from_http(system, path, span)
        # File systems without range requests of their own open the file for it, and would read ahead.
        options = {} if system.async_impl else {"cache_type": "none"}
        data = system.cat_file(path, start=start, end=stop, **options)
        return data, current_version(system, path) if self._version.tags else self._version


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

    async def get() -> tuple[bytes, Version]:
        session = await system.set_session()
        async with session.get(system.encode_url(url), **system.kwargs | {"headers": headers}) as answer:
            answer.raise_for_status()
            return await answer.read(), Version.of(answer.headers)

    found: tuple[bytes, Version] = sync(system.loop, get)
    return found
