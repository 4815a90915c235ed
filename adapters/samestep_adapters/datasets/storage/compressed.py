"""Decompresses a file as it is read."""

import bz2
import gzip
import io
import lzma
import os
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa
import zstandard

from samestep.runtime.progress import catching_up

_CHUNK_BYTES = 64 << 10
_ZSTD_WINDOW_BYTES = 1 << 31
"""That of `zstd --long=31`, the largest there is."""


def _standard(open_file: Callable[[IO[bytes]], Any], file: IO[bytes]) -> Iterator[bytes]:
    with open_file(file) as reader:
        # `read` would drop what it has gathered when it meets damage.
        yield from iter(partial(reader.read1, _CHUNK_BYTES), b"")


def _lz4(file: IO[bytes]) -> Iterator[bytes]:
    with pa.CompressedInputStream(file, "lz4") as reader:
        yield from iter(partial(reader.read, _CHUNK_BYTES), b"")


def _zstd(file: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, because zstandard's own reader takes a file that is cut off for a whole one."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES), None
    for data in iter(partial(file.read, _CHUNK_BYTES // 4), b""):
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise zstandard.ZstdError("The file ends in the middle of a frame.")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    "bz2": partial(_standard, bz2.open),
    "gzip": partial(_standard, gzip.open),
    "xz": partial(_standard, lzma.open),
    "lz4": _lz4,
    "zstd": _zstd,
}


class Decompressed(io.RawIOBase):
    """The content of a compressed file. A seek reads up to the place, from the start if it goes back.

    The chunks are the same however the content is read, so damage ends it at the same byte after any resume.
    """

    def __init__(self, open_stored: Callable[[], IO[bytes]], compression: str) -> None:
        self._open_stored, self._decompress = open_stored, DECOMPRESSORS[compression]
        self._start()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while whence == os.SEEK_END and self._take(sys.maxsize):
            pass
        target = offset if whence == os.SEEK_SET else self._position + offset
        if target < self._position:
            self._chunks.close()
            self._start()
        with catching_up(target, "B") as report:
            while self._position < target and self._take(target - self._position):
                report(self._position)
        return self._position

    def close(self) -> None:
        self._chunks.close()
        super().close()

    def _start(self) -> None:
        self._chunks = _chunks_of(self._open_stored, self._decompress)
        self._position, self._rest = 0, memoryview(b"")
        self._error: Exception | None = None

    def _take(self, most: int) -> memoryview:
        if not self._rest:
            self._rest = memoryview(self._next_chunk())
        data, self._rest = self._rest[:most], self._rest[most:]
        self._position += len(data)
        return data

    def _next_chunk(self) -> bytes:
        # A generator that has raised would look like the end of the file to whoever reads again.
        if self._error is None:
            try:
                return next(self._chunks, b"")
            except Exception as error:
                self._error = error
        raise self._error


def _chunks_of(open_stored: Callable[[], IO[bytes]], decompress: Any) -> Generator[bytes, None, None]:
    with open_stored() as file:
        yield from filter(None, decompress(file))
