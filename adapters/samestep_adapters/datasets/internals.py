"""The one place that touches private names of `datasets`: its chain of nodes, and how a node is run alone."""

import asyncio
import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import DownloadConfig, Features, SplitGenerator, load, packaged_modules
from datasets import iterable_dataset as nodes
from datasets.utils import file_utils
from pandas._libs.parsers import STR_NA_VALUES

from samestep.errors import ConfigError
from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.rows.tables import as_list

type Node = Any
NA_WORDS: set[str] = STR_NA_VALUES

FILTER_MASK: str = nodes.FilteredExamplesIterable.mask_column_name
_KINDS = {
    "ArrowExamplesIterable": "leaf",
    "ExamplesIterable": "leaf",
    "BufferShuffledExamplesIterable": "shuffle",
    "InterleavedShardsExamplesIterable": "interleave shards",
    "CyclingMultiSourcesExamplesIterable": "interleave",
    "RandomlyCyclingMultiSourcesExamplesIterable": "interleave",
    "VerticallyConcatenatedMultiSourcesExamplesIterable": "concatenate",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "zip",
    "MappedExamplesIterable": "map",
    "FilteredExamplesIterable": "filter",
    "FormattedExamplesIterable": "format",
    "RebatchedArrowExamplesIterable": "rebatch",
    "SelectColumnsIterable": "select",
    "RepeatExamplesIterable": "repeat",
    "SkipExamplesIterable": "skip",
    "TakeExamplesIterable": "take",
    "SparkExamplesIterable": "other",
    "ChangedColumns": "columns",
    "_ShardGroups": "interleave shards",
}
BEFORE_5_1 = not hasattr(nodes, "InterleavedShardsExamplesIterable")
"""That release changed how `shuffle()` works."""
_EACH_ROW_ONCE = "all_exhausted_without_replacement"


class Pipeline(NamedTuple):
    """What an `IterableDataset` is made of."""

    root: Node
    formatting: Any
    tokens: dict[str, Any]


def pipeline_of(dataset: Any) -> Pipeline:
    if dataset._distributed:
        raise ConfigError(
            "The data set went through split_dataset_by_node, and samestep would split it over the ranks again. "
            "Remove that call, or pass a DataLoader to samestep.prepare(..., already_sharded=True)."
        )
    if dataset._starting_state_dict:
        raise ConfigError(
            "A state was loaded into the data set, and samestep cannot start from it. Remove that call to "
            "load_state_dict, and resume with the loader's own state or with loader.seek(position)."
        )
    if unknown := [name for node in walk(dataset._ex_iterable) if (name := type(node).__name__) not in _KINDS]:
        raise ConfigError(
            f"The data set has a step that samestep does not know, {unknown[0]}, so it cannot be split over the ranks. "
            "Do without that step, or wrap the data set in a torch IterableDataset of your own, which one rank reads."
        )
    return Pipeline(_with_shard_groups(dataset._ex_iterable), dataset._formatting, dataset._token_per_repo_id)


def selection_of(dataset: Any) -> Ints | None:
    """The rows of a `Dataset`'s table that `select`, `shuffle` and `filter` have left, in their order."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().view("int64")


def kind(node: Node) -> str:
    return _KINDS.get(type(node).__name__, "other")


def children(node: Node) -> list[Node]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", ()))


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from walk(child)


def with_children(node: Node, below: Sequence[Node]) -> Node:
    """A copy of a node over other nodes. It keeps no state, so that many copies can run at once."""
    node = copy.copy(node)
    node._state_dict = None
    if hasattr(node, "ex_iterable"):
        (node.ex_iterable,) = below
    elif below:
        node.ex_iterables = list(below)
    return node


def formatted(node: Node, features: Any, formatting: Any = None, tokens: dict[str, Any] | None = None) -> Node:
    return nodes.FormattedExamplesIterable(node, formatting, features, tokens or {})


def selected(node: Node, columns: list[str]) -> Node:
    return nodes.SelectColumnsIterable(node, columns)


def shards_interleaved(node: Node) -> Node:
    """The interleaving of a few groups of shards that feeds a shuffle's buffer."""
    return node._interleave_shards()


def unshuffled(shuffle: Node) -> Node:
    """What `shuffle()` was called on, with its shards back in their first order."""
    node = shuffle.ex_iterable
    if isinstance(node, _ShardGroups):
        node = _merged(node.ex_iterables)
    for added in ("interleave shards", "rebatch"):
        node = node.ex_iterable if kind(node) == added else node
    try:
        return _with_shard_groups(node.shuffle_data_sources(_Unshuffler(shuffle.generator)))
    except getattr(nodes, "DataSourcesShufflingDisallowed", ()):
        return node


class _ShardGroups(nodes.CyclingMultiSourcesExamplesIterable):  # type: ignore[misc]
    """The groups of shards that feed a shuffle's buffer in `datasets` 5.0, where they look like any interleaving."""

    def _interleave_shards(self) -> Node:
        return nodes.CyclingMultiSourcesExamplesIterable(self.ex_iterables, _EACH_ROW_ONCE)


def _with_shard_groups(node: Node) -> Node:
    if not BEFORE_5_1:
        return node
    below = list(map(_with_shard_groups, children(node)))
    is_fed = kind(node) == "shuffle" and type(below[0]) is nodes.CyclingMultiSourcesExamplesIterable
    if is_fed and below[0].stopping_strategy == _EACH_ROW_ONCE and _are_shards(children(below[0])):
        below = [_ShardGroups(children(below[0]), _EACH_ROW_ONCE)]
    return with_children(node, below)


def _are_shards(groups: Sequence[Node]) -> bool:
    """Whether chains differ only in the shards that they read. Sharding keeps the very functions and arguments."""

    def settings(node: Node) -> list[Any]:
        if kind(node) == "leaf":
            scalars = (value for value in node.kwargs.values() if not isinstance(value, list))
            return [type(node), id(generate_function(node)), *map(id, scalars)]
        function = getattr(node, "mask_function", None) or getattr(node, "function", None)
        plain = [getattr(node, name, None) for name in ("column_names", "remove_columns", "batch_size", "num_times")]
        return [type(node), id(function), id(getattr(node, "fn_kwargs", None) or None), *plain]

    if {kind(group) for group in groups} == {"concatenate"}:
        return True
    return (
        bool(groups)
        and all(kind(each) not in ("take", "skip") and settings(each) == settings(groups[0]) for each in groups)
        and len({len(children(each)) for each in groups}) == 1
        and all(map(_are_shards, zip(*map(children, groups), strict=True)))
    )


def _merged(groups: Sequence[Node]) -> Node:
    """The chain that these are the shards of."""
    if kind(groups[0]) == "concatenate":
        return with_children(groups[0], [child for group in groups for child in children(group)])
    node = with_children(groups[0], list(map(_merged, zip(*map(children, groups), strict=True))))
    if kind(node) == "leaf":
        node.kwargs = nodes._merge_gen_kwargs([group.kwargs for group in groups])
    return node


class _Unshuffler:
    """Stands in for a generator, and undoes what that generator did to a list."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def shuffle(self, items: list[Any]) -> None:
        order = list(range(len(items)))
        copy.deepcopy(self._generator).shuffle(order)
        items[:] = [items[place] for place in np.argsort(order).tolist()]


def guess_features(node: Node) -> Any:
    """What `concatenate_datasets` and `interleave_datasets` make of a node's first rows."""

    def copied(node: Node) -> Node:
        return with_children(node, list(map(copied, children(node))))

    return nodes.IterableDataset(copied(node))._resolve_features().features


def joined_feature(features: list[Any]) -> Any:
    """A column's feature after joining data sets that have these. Raises ValueError if they disagree."""
    columns = [Features(column=feature) for feature in features]
    nodes._check_if_features_can_be_aligned(columns)
    return nodes._align_features(columns)[0]["column"]


def makes_batches(node: Node) -> bool:
    """Whether a map is that of `batch()`, whose rows are batches."""
    return node.function in (nodes._batch_fn, getattr(nodes, "_batch_arrow_table", None))


def column_change(node: Node) -> dict[str, str | None] | None:
    """If a map only renames or removes columns: the new name of each, or None for one that goes."""
    if isinstance(node, ChangedColumns):
        return node.change
    if kind(node) != "map" or node.features is not None or node.input_columns or node.with_indices or node.batched:
        return None
    if node.function is nodes.identity_func:
        return dict.fromkeys(node.remove_columns or ())
    if isinstance(node.function, functools.partial) and node.function.func is nodes._rename_columns_fn:
        return dict(node.function.keywords["column_mapping"])
    return None


class ChangedColumns(nodes._BaseExamplesIterable):  # type: ignore[misc]
    """Renames and removes columns of tables. `datasets` does that row by row."""

    def __init__(self, ex_iterable: Node, change: dict[str, str | None]) -> None:
        super().__init__()
        self.ex_iterable, self.change = ex_iterable, change

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((key, row) for key, table in self._iter_arrow() for row in as_list(table))

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        renamed = {old: new for old, new in self.change.items() if new is not None}
        for key, table in self.ex_iterable.iter_arrow():
            nodes._rename_columns_fn(dict.fromkeys(table.column_names), renamed)  # For its errors.
            kept = [name for name in table.column_names if name not in self.change]
            yield key, table.select([*kept, *renamed]).rename_columns([*kept, *renamed.values()])

    def shuffle_data_sources(self, generator: Any) -> Node:
        return ChangedColumns(self.ex_iterable.shuffle_data_sources(generator), self.change)

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Node:
        return ChangedColumns(self.ex_iterable.shard_data_sources(*args, **kwargs), self.change)

    iter_arrow = _iter_arrow
    num_shards = property(lambda self: self.ex_iterable.num_shards)


class OwnCast(nodes.FormattedExamplesIterable, ABC):  # type: ignore[misc]
    """A format node whose tables go through `fitted`, in place of the cast that `datasets` would make."""

    @abstractmethod
    def fitted(self, table: pa.Table) -> pa.Table: ...

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return ((key, self.fitted(table)) for key, table in self.ex_iterable.iter_arrow())


class _StandIn(nodes._BaseExamplesIterable):  # type: ignore[misc]
    """Stands in for a node, and gives rows that were read elsewhere."""

    def __init__(self, like: Node, runs: Iterable[Rows]) -> None:
        super().__init__()
        self._like, self._runs = like, runs

    is_typed = property(lambda self: self._like.is_typed)
    features = property(lambda self: self._like.features)
    iter_arrow = property(lambda self: self._iter_arrow if self._like.iter_arrow else None)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((0, row) for rows in self._runs for row in as_list(rows))

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        return ((0, rows) for rows in self._runs if len(rows))


def fed(node: Node, inputs: Sequence[Iterable[Rows]]) -> Node:
    """A copy of a node that reads `inputs` in place of its children."""
    return with_children(node, [_StandIn(child, runs) for child, runs in zip(children(node), inputs, strict=True)])


def items(node: Node, as_tables: bool) -> Iterator[Any]:
    """A node's tables or rows."""
    return (item for _, item in (node.iter_arrow() if as_tables else node))


@contextlib.contextmanager
def own_event_loops(node: Node) -> Iterator[None]:
    """Closes the event loops that a map makes for an async function. `datasets` would keep each one open."""
    loops: list[tuple[asyncio.AbstractEventLoop, Any]] = []
    node._owned_loops_and_tasks = loops
    try:
        yield
    finally:
        for loop, _ in loops:
            if not loop.is_running():
                loop.close()


def generate_function(leaf: Node) -> Any:
    return leaf.generate_tables_fn if leaf.iter_arrow else leaf.generate_examples_fn


def builder_of(leaf: Node) -> Any:
    """The `load_dataset` builder that a leaf reads with, if any."""
    return getattr(generate_function(leaf), "__self__", None)


def format_of(builder: Any) -> str:
    """The name of one of the builders that come with `datasets`, such as "parquet". Empty for any other."""
    generate = getattr(builder, "_generate_tables", None) or getattr(builder, "_generate_examples", None)
    package, _, name = getattr(generate, "__module__", "").rpartition(".")
    return str(name) if package == f"datasets.packaged_modules.{name}" and name != "generator" else ""


def streamed(builder: Any, split: str) -> Any:
    """A builder's stream. From 5.3, `datasets` reads the first Parquet file for its metadata, and fails on damage."""
    if format_of(builder) != "parquet" or not builder.info.features or builder.config.columns:
        return builder.as_streaming_dataset(split=split)
    builder._split_generators = lambda downloads: [
        SplitGenerator(name, {"files": files, "row_groups_list": [None] * len(files)})
        for name, files in downloads.download(builder.config.data_files).items()
    ]
    try:
        return builder.as_streaming_dataset(split=split)
    finally:
        del builder._split_generators


def has_own_reader(builder: Any) -> bool:
    """Whether samestep reads a builder's files itself. Agent traces are JSON, but `datasets` converts them."""
    name = format_of(builder)
    if name == "json" and builder.config.features is None:
        return not {"harness", "trace"} <= set(builder.info.features or ())
    return name in ("arrow", "csv", "json", "parquet", "text")


def reads_folder(leaf: Node) -> bool:
    """Whether a leaf is that of `imagefolder`, `audiofolder` or the like."""
    return format_of(builder_of(leaf)) == "folder_based_builder"


def shard_lists(leaf: Node) -> dict[str, list[Any]]:
    """The arguments of a leaf's function that have one item for each shard."""
    if reads_folder(leaf):
        # `datasets` makes a folder one shard, sorted by class, and keeps its metadata files in a set.
        if leaf.kwargs["add_metadata"]:
            return {"metadata_files": sorted(leaf.kwargs["metadata_files"], key=str)}
        return {"files": list(leaf.kwargs["files"])}
    return {name: value for name, value in leaf.kwargs.items() if isinstance(value, list) and value}


def paths_of(leaf: Node) -> list[str]:
    """The file of each shard of a builder's leaf, as an fsspec chain such as "gzip://a.jsonl::s3://b/a.jsonl.gz"."""
    if "files_iterables" in leaf.kwargs:
        return [str(files.args[0]) for files in leaf.kwargs["files_iterables"]]
    lists = shard_lists(leaf)
    shards = lists.get("files") or next(iter(lists.values()), [])
    paths = [shard[0] or shard[-1] if isinstance(shard, tuple) else shard for shard in shards]
    return list(map(str, paths)) if all(isinstance(path, str) for path in paths) else []


def download_config(builder: Any) -> Any:
    return DownloadConfig(token=builder.token, storage_options=builder.storage_options)


def with_storage_options(path: str, config: Any) -> tuple[str, dict[str, Any]]:
    """A URL and its options as fsspec takes them."""
    prepared: tuple[str, dict[str, Any]] = file_utils._prepare_path_and_storage_options(path, config)
    return prepared


def add_http_login(system: Any, url: str, options: dict[str, Any]) -> None:
    """Newer releases of fsspec keep the `auth` of `client_kwargs` out of the session, and add it to each request."""
    if hasattr(system, "_set_request_auth"):
        system._set_request_auth(url, options)


def config_class(format_name: str) -> Any:
    """The dataclass of the options of a builder that comes with `datasets`."""
    return load.import_main_class(packaged_modules._PACKAGED_DATASETS_MODULES[format_name][0]).BUILDER_CONFIG_CLASS
