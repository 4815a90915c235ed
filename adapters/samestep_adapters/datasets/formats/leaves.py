"""Chooses the reader for the leaf of a pipeline."""

from typing import Any

import datasets

from samestep.errors import DataError
from samestep.sources import Visit
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.arrow_files import ArrowFiles
from samestep_adapters.datasets.formats.csv_files import CsvFiles
from samestep_adapters.datasets.formats.files import Files
from samestep_adapters.datasets.formats.generated import open_generated
from samestep_adapters.datasets.formats.json_files import JsonFiles
from samestep_adapters.datasets.formats.parquet_files import ParquetFiles
from samestep_adapters.datasets.formats.text_files import TextFiles
from samestep_adapters.datasets.parts import Format1, Part
from samestep_adapters.datasets.storage import Storage
from samestep_adapters.datasets.storage.hub import Commits

_READERS: dict[str, Any] = {each.label: each for each in (ArrowFiles, CsvFiles, JsonFiles, ParquetFiles, TextFiles)}
_MOST_PATHS_TO_SAMPLE = 256


class Leaves:
    """Opens the leaves of one data set, which have `all_shards` shards together."""

    def __init__(self, all_shards: int, format_1: Format1 | None, commits: Commits) -> None:
        self._all_shards, self._format_1, self._commits = all_shards, format_1, commits
        self._features: dict[tuple[int, str], Any] = {}

    def open(self, leaf: internals.Node, columns: list[str] | None, *, in_order: bool, shuffled: bool) -> Part:
        """Only `columns` need to be read, if they are given."""
        builder = internals.builder_of(leaf)
        name = internals.format_of(builder)
        if not internals.has_own_reader(builder):
            for path in internals.paths_of(leaf)[:1] if name else ():
                self._commits.in_path(path, None, can_move=False)
            return open_generated(leaf, name, columns)
        paths = internals.paths_of(leaf)
        shards = list(zip(paths, leaf.kwargs.get("row_groups_list") or [None] * len(paths), strict=True))
        if shuffled and not in_order:
            # Undoing a shuffle does not restore the order if the list has changed since, as with reshard().
            shards.sort(key=lambda shard: (shard[0].rpartition("::")[2], shard[0], shard[1] or ()))
        config = internals.download_config(builder)
        storage = Storage([self._commits.in_path(path, config) for path, _ in shards], config)
        if storage.is_remote and storage.paths != [path for path, _ in shards]:
            # The script has listed a later commit than the saved one, which lacks the files that have come since.
            kept = [index for index, size in enumerate(storage.sizes) if size is not None] or range(len(shards))
            storage, shards = Storage([storage.paths[i] for i in kept], config), [shards[i] for i in kept]
        features = builder.info.features or self._found_features(builder, paths[0], columns)
        reader: Files = _READERS[name](storage, builder, features, columns, self._format_1)
        if isinstance(reader, ParquetFiles):
            reader.divide([groups for _, groups in shards], None if in_order else self._all_shards)
        return reader

    def _found_features(self, builder: Any, path: str, columns: list[str] | None) -> Any:
        """The features of the whole split, because a shuffle or `shard()` may have left the leaf only one file."""
        splits, stored = builder.config.data_files, path.rpartition("::")[2]
        split = next((name for name, files in splits.items() if len(splits) == 1 or stored in files), "")
        if (place := (id(builder), f"{split} {columns}")) not in self._features:
            self._features[place] = find_features(builder, split, columns, self._format_1)
        return self._features[place]


def find_features(builder: Any, split: str, columns: list[str] | None, format_1: Format1 | None = None) -> Any:
    """The features of a builder's files, from a sample that passes over empty and damaged ones. None if unknown."""
    name, splits = internals.format_of(builder), builder.config.data_files
    if name not in _READERS or not splits:
        return None
    paths, config = list(splits.get(split) or next(iter(splits.values()))), internals.download_config(builder)
    for chosen in paths[:: len(paths) // _MOST_PATHS_TO_SAMPLE + 1], paths:
        chains = (
            chosen
            if name in ("arrow", "parquet", "text")
            else datasets.StreamingDownloadManager(download_config=config).extract(chosen)
        )
        reader = _READERS[name](Storage(chains, config), builder, None, columns, format_1)
        if reader.features:
            return reader.features
    for unit in range(reader.units):
        next(reader.read(Visit(unit), None, 1, 0), None)  # For the error of a damaged file.
    raise DataError(f"The data has no rows: {reader.name(0)} is empty{', and so are the others' * (len(paths) > 1)}.")
