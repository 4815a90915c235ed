"""Tells the format of a token file, from its first bytes and from the index beside it."""

import io
import math
import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from samestep.errors import Damaged, DataError
from samestep.order.arrays import Ints
from samestep_adapters.datasets.tokens.arrays import StoredArray
from samestep_adapters.datasets.tokens.borders import Listed, require_ascending

MEGATRON, DATATROVE, BARE = "Megatron's format", "datatrove's format", "bare tokens"
FIRST_BYTES = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""By magic number and version."""
_LLM_C_MAGIC = (20240520, 20240522, 20240801)
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Header:
    """What is known of a file before its tokens are read."""

    format: str
    dtype: np.dtype[Any]
    tokens: int
    first_byte: int = 0
    row_tokens: int | None = None
    """The width of an array of two dimensions."""

    def token_at(self, byte: int) -> int:
        """The first token that begins at or after a byte."""
        return max(-((self.first_byte - byte) // self.dtype.itemsize), 0)


def header_of_array(first_bytes: bytes, size: int, dtype: np.dtype[Any] | None) -> Header:
    """For a file without an index."""
    if first_bytes.startswith(npy.MAGIC_PREFIX):
        return _whole(_numpy_header(first_bytes), size, "its header")
    magic, version, count = struct.unpack("<3i", first_bytes[:12].ljust(12))
    if magic in _LLM_C_MAGIC:
        if (magic, version) not in _LLM_C_TYPES:
            raise DataError(f"It is an llm.c file of the kind {magic}, version {version}, and not one of plain tokens.")
        header = Header("llm.c's format", np.dtype(_LLM_C_TYPES[magic, version]), count, FIRST_BYTES)
        return _whole(header, size, "its header")
    if dtype is None:
        raise DataError(
            "It has no header, and no .idx or .index file beside it, so the type of its tokens cannot be known. Put "
            'its index back, or set "dtype" to the type that it was written with, such as "uint16" or "uint32".'
        )
    if size % dtype.itemsize:
        raise Damaged(f'Its {size:,} bytes are no whole number of {dtype} tokens. It is cut off, or "dtype" is wrong.')
    _refuse_halves(first_bytes, dtype)
    return Header(BARE, dtype, size // dtype.itemsize)


class MegatronIndex:
    """An .idx file: a header, each sequence's length and first byte, and each document's first sequence."""

    def __init__(self, file: IO[bytes], index_size: int) -> None:
        start = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        magic, version, code, self._sequences, documents = _MEGATRON_HEADER.unpack(start)
        if (magic, version) != (b"MMIDIDX\0\0", 1):
            raise Damaged("The .idx file beside it does not begin as Megatron's do.")
        if code not in _MEGATRON_TYPES:
            raise DataError(f"The .idx file beside it has the type code {code}, which is not that of integers.")
        self._dtype, count, at = np.dtype(_MEGATRON_TYPES[code]), self._sequences, _MEGATRON_HEADER.size
        # A multimodal index has one more byte for each sequence.
        if index_size - (expected := at + 12 * count + 8 * documents) not in (0, count):
            raise Damaged(f"The .idx file beside it has {index_size:,} bytes, but its header calls for {expected:,}.")
        self._lengths = StoredArray(file, "<i4", at, count)
        self._bytes = StoredArray(file, "<i8", at + 4 * count, count)
        self._firsts = StoredArray(file, "<i8", at + 12 * count, documents)
        self._last_first = _last(self._firsts)

    def header(self, size: int) -> Header:
        tokens = _last(self._bytes) // self._dtype.itemsize + _last(self._lengths)
        return _whole(Header(MEGATRON, self._dtype, tokens), size, "the .idx file beside it")

    def borders(self, header: Header) -> Listed:
        """Sequences after the last document, which a writer leaves if it never ends one, are a row each."""
        documents = max(self._firsts.length - 1, 0)

        def places(first: int, last: int) -> Ints:
            listed = self._firsts.read(min(first, documents), min(last + 1, documents))
            unlisted = np.arange(max(first, documents), last + 1) - documents + self._last_first
            require_ascending(sequences := np.concatenate([listed, unlisted]), self._sequences)
            starts = self._bytes.read(int(sequences[0]), min(int(sequences[-1]) + 1, self._sequences))
            found: Ints = np.append(starts // self._dtype.itemsize, header.tokens)[sequences - sequences[0]]
            return found

        require_ascending(np.array([self._last_first]), self._sequences)
        return Listed(places, documents + self._sequences - self._last_first, header.tokens)


class DatatroveIndex:
    """An .index file: the token at which each document ends."""

    def __init__(self, file: IO[bytes], index_size: int) -> None:
        if index_size % 8:
            raise Damaged("The .index file beside it is cut off.")
        self._ends = StoredArray(file, "<i8", 0, index_size // 8)

    def header(self, size: int) -> Header:
        if size not in (2 * (tokens := _last(self._ends)), 4 * tokens):
            raise Damaged(
                f"It has {size:,} bytes, but the .index file beside it lists {tokens:,} tokens of 2 or 4 bytes. One of "
                "them is cut off, or they do not belong together."
            )
        return Header(DATATROVE, np.dtype("<u2" if size == 2 * tokens else "<u4"), tokens)

    def borders(self, header: Header) -> Listed:
        def places(first: int, last: int) -> Ints:
            return self._ends.read(first - 1, last) if first else np.append(0, self._ends.read(0, last))

        return Listed(places, self._ends.length, header.tokens)


def _last(array: StoredArray) -> int:
    return int(array.read(array.length - 1, array.length)[0]) if array.length else 0


def _whole(header: Header, size: int, witness: str) -> Header:
    if size != (expected := header.first_byte + header.tokens * header.dtype.itemsize):
        cause = "It is cut off, or the two do not belong together" if size < expected else "The two do not agree"
        raise Damaged(f"It has {size:,} bytes, but {witness} calls for {expected:,}. {cause}.")
    return header


def _numpy_header(first_bytes: bytes) -> Header:
    file = io.BytesIO(first_bytes)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except Exception as error:
        raise Damaged(f"Its NumPy header cannot be read: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        raise DataError(
            f"It holds an array of {dtype} with the shape {shape}{' in Fortran order' * is_fortran}. Save the tokens "
            "as integers, in one dimension or with a row for each sequence."
        )
    width = shape[1] if len(shape) == 2 else None
    return Header(f"NumPy arrays of {len(shape)} dimensions", dtype, math.prod(shape), file.tell(), width)


def _refuse_halves(first_bytes: bytes, dtype: np.dtype[Any]) -> None:
    """Tokens that are read in halves are all within the vocabulary, so nothing else would notice."""
    if len(first_bytes) == FIRST_BYTES and dtype.itemsize in (2, 4):
        low, high = np.frombuffer(first_bytes, dtype).reshape(-1, 2).T
        if high.max() < 4 and len(np.unique(low)) > 16:
            raise DataError(
                f'Read as {dtype}, every second token is 0 or nearly so. Set "dtype" to the wider type that the file '
                "was written with."
            )
