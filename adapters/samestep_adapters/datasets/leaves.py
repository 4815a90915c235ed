"""Chooses the reader for the leaf of a pipeline."""

import os
from collections.abc import Iterator
from typing import Any

import datasets

from samestep.errors import DataError
from samestep.keys import key
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.csv_files import CsvFiles
from samestep_adapters.datasets.files import Files
from samestep_adapters.datasets.json_files import JsonFiles
from samestep_adapters.datasets.parquet_files import ParquetFiles
from samestep_adapters.datasets.parts import Part, Replayed
from samestep_adapters.datasets.storage import Storage, public
from samestep_adapters.datasets.text_files import TextFiles

_READERS: dict[str, Any] = {"csv": CsvFiles, "json": JsonFiles, "parquet": ParquetFiles, "text": TextFiles}
_MOST_PATHS_TO_SAMPLE = 256


class Leaves:
    """Opens the leaves of one data set, which have `all_shards` shards together."""

    def __init__(self, all_shards: int) -> None:
        self._all_shards = all_shards
        self._features: dict[tuple[int, str], Any] = {}

    def open(self, leaf: internals.Node, columns: list[str] | None, *, in_order: bool, shuffled: bool) -> Part:
        """Only `columns` need to be read, if they are given."""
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
        features = builder.info.features or self._found_features(builder, paths[0], columns)
        reader: Files = _READERS[name](storage, builder, features, columns)
        if isinstance(reader, ParquetFiles):
            reader.divide([groups for _, groups in shards], None if in_order else self._all_shards)
        return reader

    def _found_features(self, builder: Any, path: str, columns: list[str] | None) -> Any:
        """From all files of the split, of which a shuffle or `shard()` may have left this leaf a single one."""
        splits, stored = builder.config.data_files, path.rpartition("::")[2]
        split = next((name for name, files in splits.items() if len(splits) == 1 or stored in files), "")
        if (place := (id(builder), f"{split} {columns}")) not in self._features:
            self._features[place] = find_features(builder, split, columns)
        return self._features[place]


def find_features(builder: Any, split: str, columns: list[str] | None) -> Any:
    """The features of a builder's files, from a sample that passes over empty and damaged ones. None if unknown."""
    name, splits = internals.format_of(builder), builder.config.data_files
    if name not in _READERS or not splits:
        return None
    paths, config = list(splits.get(split) or next(iter(splits.values()))), internals.download_config(builder)
    for chosen in paths[:: len(paths) // _MOST_PATHS_TO_SAMPLE + 1], paths:
        chains = (
            chosen
            if name in ("parquet", "text")
            else datasets.StreamingDownloadManager(download_config=config).extract(chosen)
        )
        reader = _READERS[name](Storage(chains, config), builder, None, columns)
        if reader.features:
            return reader.features
    for unit in range(reader.units):
        next(reader.read(unit, None, 1, 0), None)  # For the error of a damaged file.
    raise DataError(f"The data has no rows: {reader.name(0)} is empty{', and so are the others' * (len(paths) > 1)}.")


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
    # The files of other formats, such as WebDataset's, are measured too.
    paths = next((value for value in lists.values() if format_name and isinstance(value[0], str)), None)
    stored = Storage(paths, internals.download_config(internals.builder_of(leaf))).files() if paths else ()
    return Replayed(
        start, shard_name, bool(leaf.iter_arrow), leaf.num_shards, label, runs_user_code=not pure, stored=stored
    )


def _hint(shard: Any) -> str | int:
    """What tells a shard from others, and stays the same when files move."""
    if isinstance(shard, str | os.PathLike):
        return public(str(shard)).rpartition("/")[2]
    if isinstance(shard, datasets.Dataset):
        return len(shard)
    return shard if isinstance(shard, int) else ""
