"""Reads only the head of a file, and tells how many stored bytes that was. A compressed file's rows do not tell it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from samestep.errors import Damaged


@dataclass
class Head:
    bytes_left: int
    was_cut: bool = False


_head: ContextVar[Head | None] = ContextVar("head", default=None)


@contextmanager
def reading_head(stored_bytes: int) -> Iterator[Head]:
    """In this block a file breaks off after so many bytes, as a damaged one does. Readers give the rows before that."""
    token = _head.set(head := Head(stored_bytes))
    try:
        yield head
    finally:
        _head.reset(token)


def within_head(file: Any) -> Any:
    """Storage passes each stored file through this before it is read from front to back."""
    return file if (head := _head.get()) is None else _Cut(file, head)


class _Cut(io.RawIOBase):
    def __init__(self, file: Any, head: Head) -> None:
        self._file, self._head = file, head

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        if not self._head.bytes_left:
            self._head.was_cut = True
            raise Damaged("Only the head of the file is read.")
        data = self._file.read(min(len(buffer), self._head.bytes_left))
        buffer[: len(data)] = data
        self._head.bytes_left -= len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
