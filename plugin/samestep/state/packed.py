"""Long lists in a state, as short text."""

import base64
import binascii
import zlib
from typing import Any

import numpy as np

from samestep.errors import StateError
from samestep.order.arrays import Ints

_MOST_BYTES = 256 << 20


def packed(data: bytes, level: int = 6) -> str:
    return base64.b64encode(zlib.compress(data, level)).decode()


def unpacked(text: str) -> bytes:
    reader = zlib.decompressobj()
    try:
        data = reader.decompress(base64.b64decode(text), _MOST_BYTES)
    except (binascii.Error, ValueError, zlib.error):
        data = b""
    if not reader.eof:
        raise StateError("The state is damaged: a packed list cannot be read. Use another checkpoint.")
    return data


def packed_ints(values: Any, *, ascending: bool = False) -> str:
    """Numbers that mostly ascend are kept as their differences."""
    values = np.asarray(values, np.int64)
    values = np.diff(values, prepend=0) if ascending else values
    # With the sign in the lowest bit, and the bytes grouped by their place, most of the text is zeros.
    unsigned = ((values << 1) ^ (values >> 63)).astype("<u8")
    width = max((int(unsigned.max(initial=0)).bit_length() + 7) // 8, 1)
    planes = unsigned.view(np.uint8).reshape(-1, 8)[:, :width].T
    return packed(bytes([width, ascending]) + planes.tobytes())


def unpacked_ints(text: str) -> Ints:
    data = unpacked(text)
    if len(data) < 2 or not 1 <= data[0] <= 8 or (len(data) - 2) % data[0]:
        raise StateError("The state is damaged: a list of numbers is cut off. Use another checkpoint.")
    planes = np.frombuffer(data, np.uint8, offset=2).reshape(data[0], -1)
    unsigned = np.zeros(planes.shape[1], np.uint64)
    for place, plane in enumerate(planes):
        unsigned |= plane.astype(np.uint64) << np.uint64(8 * place)
    values: Ints = (unsigned >> np.uint64(1)).astype(np.int64) ^ -(unsigned & np.uint64(1)).astype(np.int64)
    return values.cumsum() if data[1] else values
