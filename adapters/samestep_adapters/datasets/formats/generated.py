"""Leaves that `datasets`' own code reads: generators, data in memory, WebDataset and folders of images or sound."""

import os
from collections.abc import Iterator
from typing import Any

import datasets

from samestep.errors import DataError
from samestep.order.keys import key
from samestep.runtime.faults import public
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.schemas import is_guess
from samestep_adapters.datasets.formats.tar_members import tar_members
from samestep_adapters.datasets.parts import Part
from samestep_adapters.datasets.parts.steps import Replayed
from samestep_adapters.datasets.storage import Storage


def open_generated(leaf: internals.Node, format_name: str, columns: list[str] | None) -> Part:
    """A unit is one item of each of the leaf's lists. `format_name` is empty unless those are a builder's files."""
    generate, builder, gives_tables = internals.generate_function(leaf), internals.builder_of(leaf), leaf.iter_arrow
    lists = internals.shard_lists(leaf)
    first: list[Any] = next(iter(lists.values()), [None])

    def start(unit: int, size: int, seed: int, **others: Any) -> Iterator[Any]:
        items = generate(**leaf.kwargs | {name: [value[unit]] for name, value in lists.items()} | others)
        # A generator may fill the same dict again for its next row.
        return (item.copy() if type(item) is dict else item for _, item in items)

    def shard_name(unit: int) -> str:
        paths = (str(value[unit]) for value in lists.values() if isinstance(value[unit], str | os.PathLike))
        return next((public(path) for path in paths if "/" in path), f"shard {unit}")

    if not (format_name and (paths := internals.paths_of(leaf))):
        label = f"{len(first)} shards {key(*(_hint(item) for name in sorted(lists) for item in lists[name])):016x}"
        in_memory = isinstance(first[0], datasets.Dataset)
        return Replayed(start, shard_name, bool(gives_tables), len(first), label, runs_user_code=not in_memory)

    storage = Storage(paths, internals.download_config(builder))
    features = {name: each for name, each in (builder.info.features or {}).items() if not columns or name in columns}
    guessed = [name for name, each in features.items() if is_guess(format_name, name, each)]
    features = {name: each for name, each in features.items() if name not in guessed}

    def start_file(unit: int, size: int, seed: int) -> Iterator[Any]:
        with storage.naming_errors(storage.name(unit)):
            others = {"tar_iterators": [tar_members(storage, unit)]} if format_name == "webdataset" else {}
            for item in storage.unchanged(unit, start(unit, size, seed, **others) if storage.sizes[unit] != 0 else ()):
                if not gives_tables:
                    _refuse_casts(item, features, "")
                yield item

    label = "folder" if internals.reads_folder(leaf) else format_name
    part = Replayed(start_file, storage.name, bool(gives_tables), len(paths), label, storage=storage)
    part.gives_paths = label == "folder"
    part.values_changed_since_format_1 = bool(guessed)
    return part


def _refuse_casts(value: Any, feature: Any, path: str) -> None:
    """`datasets` finds the types in the first few rows, and would then turn "007" into 7, or 1.5 into 1."""
    if isinstance(feature, dict) and isinstance(value, dict):
        for name, each in feature.items():
            _refuse_casts(value.get(name), each, f"{path}/{name}")
    elif isinstance(feature, datasets.List) and isinstance(value, list):
        for item in value:
            _refuse_casts(item, feature.feature, path)
    elif isinstance(feature, datasets.Value) and isinstance(value, str | int | float):
        is_nan = value != value
        if not is_nan and feature.encode_example(value) != value:
            raise DataError(
                f"Its column {path[1:]!r} holds {value!r:.80}, but the data set's holds {feature.dtype}. Make the "
                "files agree, or declare `features` with `Json` for that column, or keep only the other columns."
            )


def _hint(shard: Any) -> str | int:
    """A name for a shard that does not change when the files move."""
    if isinstance(shard, str | os.PathLike):
        return public(str(shard)).rpartition("/")[2]
    if isinstance(shard, datasets.Dataset):
        return len(shard)
    return shard if isinstance(shard, int) else ""
