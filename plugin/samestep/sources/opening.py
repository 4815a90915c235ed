"""Decides what kind of data a user has handed in."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from os import PathLike
from types import FunctionType
from typing import Any

import pyarrow as pa
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from samestep.errors import ConfigError, DataError
from samestep.order.weights import Mix
from samestep.protocols import BatchSizeProvider
from samestep.registry import find_adapter
from samestep.rows.digest import digest
from samestep.sources import DataAdapter, Indexed, Stream
from samestep.sources.iterables import IterableStream
from samestep.sources.plain import MapStyle
from samestep.sources.stretches import IndexedAsStream
from samestep.sources.tables import TableRows

_REMEDIES: list[tuple[Any, str]] = [
    (type, "It is a class. Pass an instance of it."),
    (DataLoader, "Pass its data set, or keep the DataLoader and call samestep.prepare on it."),
    (Mix, "A mix goes straight into a Loader: list its sources in the outer mix, or tokenize each of them."),
    (str | bytes | PathLike, "Open the files with datasets.load_dataset(..., split='train', streaming=True)."),
    (set | frozenset, "Its order differs between processes. Pass a sorted list."),
]


def open_data(data: Any) -> Indexed | Stream:
    """`data` as a source, through an adapter if one claims it."""
    source = data if isinstance(data, Indexed | Stream) else _open(data)
    try:
        count = len(source) if isinstance(source, Indexed) else source.units
    except (TypeError, OverflowError) as error:
        raise ConfigError(f"len() of the {type(data).__name__} fails: {error}. It must count the rows.") from error
    if not count:
        raise DataError(f"The {type(data).__name__} has no rows. Check the paths and filters that it was made with.")
    return source


def open_stream(data: Any) -> Stream:
    """`data` as a stream, also if it is indexed."""
    source = open_data(data)
    return IndexedAsStream(source) if isinstance(source, Indexed) else source


def sample_digest(data: Any) -> str | None:
    """A digest of rows from all over a map-style data set, if reading them runs no user code."""
    if type(data) in (Subset, TensorDataset, ConcatDataset):
        parts = data.tensors if type(data) is TensorDataset else getattr(data, "datasets", None)
        digests = [sample_digest(part) for part in parts or (data.dataset, data.indices)]
        return None if None in digests else digest(digests)
    with suppress(Exception):  # What cannot be read here fails again in its place, or is not read by index at all.
        source = _open(data)
        if isinstance(source, Indexed) and (source.pure or source.recognises_itself):
            return digest([json.dumps(source.identity(), sort_keys=True)])
    return None


def _open(data: Any) -> Indexed | Stream:
    if adapter := find_adapter(data, DataAdapter):
        return adapter.open(data)
    refused = f"A {type(data).__name__} cannot be a Loader's data."
    for kind, remedy in _REMEDIES:
        if isinstance(data, kind):
            raise ConfigError(f"{refused} {remedy}")
    if isinstance(data, BatchSizeProvider) and hasattr(data, "seek"):  # A samestep loader.
        raise ConfigError(f"{refused} Pass the data that it was built from.")
    # An iterator with an __iter__ written in Python may rewind there.
    if isinstance(data, Iterator) and not isinstance(type(data).__iter__, FunctionType):
        raise ConfigError(
            f"{refused} It can be read only once. Pass an object whose __iter__ starts from the beginning."
        )
    if isinstance(data, Mapping) and 0 not in data:
        raise ConfigError(f"{refused} Pick one of its entries {list(data)!r:.200}, or combine them with samestep.mix.")
    if isinstance(data, pa.Table | pa.RecordBatch):
        return TableRows(pa.table(data))
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        return MapStyle(data)
    if isinstance(data, Iterable):
        return IterableStream(data)
    raise ConfigError(f"{refused} It needs __len__ and __getitem__, or __iter__.")
