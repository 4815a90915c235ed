"""Chooses the reader for the leaf of a pipeline."""

import os
from collections.abc import Iterator
from typing import Any

import datasets

from samestep.errors import DataError
from samestep.keys import key
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.csv_files import CsvFiles
from samestep_adapters.datasets.json_files import JsonFiles
from samestep_adapters.datasets.parquet_files import ParquetFiles
from samestep_adapters.datasets.parts import Part, Replayed
from samestep_adapters.datasets.storage import Storage, public
from samestep_adapters.datasets.text_files import TextFiles

_READERS: dict[str, Any] = {"csv": CsvFiles, "json": JsonFiles, "parquet": ParquetFiles, "text": TextFiles}


def find_features(builder: Any, split: str, columns: list[str] | None) -> Any:
    """The features of a builder's files, from a sample that tolerates empty and damaged ones. None if unknown."""
    name, files = internals.format_of(builder), builder.config.data_files or {}
    if name not in _READERS or not (paths := list(files.get(split) or next(iter(files.values()), ()))):
        return None
    config = internals.download_config(builder)
    if name != "parquet":
        paths = datasets.StreamingDownloadManager(download_config=config).extract(paths)
    reader = _READERS[name](Storage(paths, config), builder, columns)
    if not reader.features:
        for unit in range(reader.units):
            next(reader.read(unit, None, 1, 0), None)  # For the error of a damaged file.
        raise DataError(f"There are no rows in {reader.name(0)} or any other of the {len(paths)} data files.")
    return reader.features


def open_leaf(leaf: internals.Node, all_shards: int, columns: list[str] | None, in_order: bool, shuffled: bool) -> Part:
    """`all_shards` counts those of the whole data set. Only `columns` need to be read, if they are given."""
    builder = internals.builder_of(leaf)
    name = internals.format_of(builder)
    if name not in _READERS or (name == "json" and not JsonFiles.can_read(builder)):
        return _generated(leaf, name)
    paths = internals.paths_of(leaf)
    shards = list(zip(paths, leaf.kwargs.get("row_groups_list") or [None] * len(paths), strict=True))
    if shuffled and not in_order:
        # Undoing a shuffle does not restore the order if the list has changed since, as with reshard().
        shards.sort(key=lambda shard: (shard[0].rpartition("::")[2], shard[0], shard[1] or ()))
    storage = Storage([path for path, _ in shards], internals.download_config(builder))
    if name == "parquet":
        return ParquetFiles(storage, builder, columns, [groups for _, groups in shards], 0 if in_order else all_shards)
    reader: Part = _READERS[name](storage, builder, columns)
    return reader


def _generated(leaf: internals.Node, format_name: str) -> Part:
    generate = internals.generate_function(leaf)
    lists = {name: value for name, value in leaf.kwargs.items() if isinstance(value, list) and value}
    in_memory = any(isinstance(value[0], datasets.Dataset) for value in lists.values())

    def start(unit: int, size: int, seed: int) -> Iterator[Any]:
        shard = {name: [value[unit]] for name, value in lists.items()}
        return (item for _, item in generate(**{**leaf.kwargs, **shard}))

    def shard_name(unit: int) -> str:
        paths = (str(value[unit]) for value in lists.values() if isinstance(value[unit], str | os.PathLike))
        return next((public(path) for path in paths if "/" in path), f"shard {unit}")

    contents = key(*(_hint(item) for _, value in sorted(lists.items()) for item in value))
    label = f"{leaf.num_shards} shards {contents:016x}"
    pure = in_memory or format_name == "arrow"
    return Replayed(start, shard_name, bool(leaf.iter_arrow), leaf.num_shards, label, runs_user_code=not pure)


def _hint(shard: Any) -> str | int:
    """What tells a shard from others, and stays the same when files move."""
    if isinstance(shard, str | os.PathLike):
        return public(str(shard)).rpartition("/")[2]
    if isinstance(shard, datasets.Dataset):
        return len(shard)
    return shard if isinstance(shard, int) else ""
