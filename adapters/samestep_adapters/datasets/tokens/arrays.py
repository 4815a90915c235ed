"""Reads ranges of an array that is stored in a file."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from samestep.errors import Damaged


class StoredArray:
    """`length` numbers from a byte of an open file on.

    Local files are read by range too. A memory map would end the process with SIGBUS if its file were cut short.
    """

    def __init__(self, file: IO[bytes], dtype: Any, first_byte: int, length: int) -> None:
        self._file, self._dtype, self._first_byte, self.length = file, np.dtype(dtype), first_byte, length
        self._held_from, self._held = 0, np.empty(0, dtype)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """What `hold` has kept is not read again."""
        if not self._held_from <= start < (held_to := self._held_from + len(self._held)):
            return self._stored(start, stop)
        held = self._held[start - self._held_from : stop - self._held_from]
        return held if stop <= held_to else np.concatenate([held, self._stored(held_to, stop)])

    def hold(self, start: int, stop: int) -> None:
        self._held_from, self._held = start, self.read(start, stop)

    def _stored(self, start: int, stop: int) -> NDArray[Any]:
        dtype = self._dtype
        self._file.seek(self._first_byte + start * dtype.itemsize)
        data = self._file.read(wanted := (stop - start) * dtype.itemsize)
        if len(data) != wanted:
            raise Damaged("The file, or one that belongs to it, is cut off.")
        return np.frombuffer(data, dtype)
