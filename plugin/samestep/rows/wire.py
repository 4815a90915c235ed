"""Pickles for rows that go to another process of the same job."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import torch

from samestep.errors import DataError

_INTEGERS = {1: torch.int8, 2: torch.int16}


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Like `pickle.dumps`, but a view or a slice does not bring along all that it was cut from."""
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5, buffer_callback=buffer_callback).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise DataError(f"Rows or batches go to other processes, so they must be picklable: {error}") from error
    return file.getvalue()


def split(value: Any) -> list[Any]:
    """A pickle, followed by the large buffers that it refers to."""
    large: list[Any] = []

    def inline(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < 1 << 16:
            return small
        large.append(buffer.raw())
        return False

    return [dumps(value, inline), *large]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            try:
                return torch.from_numpy, (value.numpy(force=True),)
            except TypeError:  # NumPy lacks this dtype.
                # Importing megatron-core 0.21 breaks torch 2.16's own unpickling of tensors.
                if value.is_floating_point():
                    return torch.Tensor.view, (value.detach().view(_INTEGERS[value.element_size()]), value.dtype)
                return value.detach().to("cpu", copy=True).__reduce_ex__(5)
        if type(value) is pa.Table and value.get_total_buffer_size() > 1.1 * value.nbytes + 1024:
            columns = [
                pa.chunked_array([pa.concat_arrays([c]) for c in each.chunks], each.type) for each in value.columns
            ]
            return pa.Table.from_arrays(columns, schema=value.schema).__reduce__()
        return NotImplemented
