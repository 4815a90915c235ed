"""A remote file that fetches exactly the bytes that are read."""

import io
import os
from typing import Any

from samestep.faults import is_passing


class RemoteFile(io.RawIOBase):
    """Each read is one range request. fsspec's own files read megabytes ahead, and ask for the size."""

    def __init__(self, system: Any, path: str, size: int) -> None:
        self._system, self._path, self.size = system, path, size
        self._position, self._held_from, self._held = 0, 0, b""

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
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        if stop <= start or self._held_from <= start <= stop <= self._held_from + len(self._held):
            return self._held[start - self._held_from : stop - self._held_from] if start < stop else b""
        # File systems without range requests of their own open the file for it, and would read ahead.
        options = {} if self._system.async_impl else {"cache_type": "none"}
        try:
            data: bytes = self._system.cat_file(self._path, start=start, end=stop, **options)
        except OSError as error:
            raise ConnectionError(f"{type(error).__name__}: {error}") if is_passing(error) else error from None
        if len(data) == self.size > stop - start:  # The server ignores ranges.
            self._held, self._held_from = data, 0
            return data[start:stop]
        if len(data) != stop - start:
            raise ConnectionError(f"Asked for {stop - start} bytes and got {len(data)}. Has the file changed?")
        return data
