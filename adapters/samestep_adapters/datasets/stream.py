"""A `datasets.IterableDataset` as a stream of units."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import pyarrow as pa
from datasets.features.features import cast_to_python_objects, require_decoding
from datasets.formatting import get_formatter

from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.digest import digest
from samestep.rows.filters import FILTERS, Filters, identity_of
from samestep.rows.tables import as_list
from samestep.runtime.faults import retrying
from samestep.runtime.sharing import same_reads, side_by_side
from samestep.sources import ROW_OPTIONS, Layout, Piece, Stream, Visit
from samestep_adapters.datasets import internals
from samestep_adapters.datasets.formats.csv_files import CsvFiles
from samestep_adapters.datasets.formats.files import Files
from samestep_adapters.datasets.formats.parquet_files import ParquetFiles
from samestep_adapters.datasets.layout import DatasetLayout
from samestep_adapters.datasets.media import left_encoded, media_of
from samestep_adapters.datasets.parts import Format1, Part
from samestep_adapters.datasets.parts.filtered import Filtered
from samestep_adapters.datasets.parts.steps import Changed, Mapped
from samestep_adapters.datasets.pipelines.planning import PartBuilder
from samestep_adapters.datasets.storage.hub import Commits
from samestep_adapters.datasets.storage.listing import one_listing

_COMPARED_ROWS = 32
_COMPARED_PIECES = 8
_COMPARED_PARTS = 4
_SHOWN_CHARACTERS = 200
_FILTERED_ROWS = 256
_SAMPLED_FILES = 4
_CONTENT = "content of the files"


class Selection(NamedTuple):
    """A data set, and the filters of a config."""

    dataset: Any
    filters: Filters | None = None
    dropped: Sequence[str] = ()
    """The columns that are read for the filters alone."""


class Origin(NamedTuple):
    """Where a data set comes from."""

    commits: Commits
    reload: Callable[[dict[str, str]], Stream] | None
    """Loads it at other commits. None for a script's own data set, whose arguments are not known."""


class DatasetStream(Stream):
    """Gives the rows of plain iteration. They stay in tables unless the pipeline or a feature needs Python objects."""

    marks_fit_any_size = True

    def __init__(self, selection: Selection, format_1: Format1 | None = None, origin: Origin | None = None) -> None:
        dataset, self._filters, dropped = selection
        self._origin = origin = origin or Origin(Commits(), None)
        pipeline, features = internals.pipeline_of(dataset), dataset.features
        builder = PartBuilder(pipeline.root, format_1, origin.commits)
        root, formatting = builder.root, pipeline.formatting
        applied = builder.guesses.declared(features, root)
        self._arguments, self._tokens = (selection, format_1, origin), pipeline.tokens
        self._decodes, self._media = bool(applied) and require_decoding(applied), media_of(applied, root)
        self._format = formatting.format_type if formatting else None
        self._formatter = get_formatter(self._format, features=applied, token_per_repo_id=pipeline.tokens)
        wants_tables = bool(formatting and formatting.is_table)
        if formatting or (features and root.features != features):
            if self._media and not (formatting or root.iter_arrow):
                features, self.decodes = left_encoded(features, self._media), True
            root = internals.formatted(root, features, formatting, pipeline.tokens)
        part = builder.plan(root)
        if root.iter_arrow and self._decodes and not wants_tables:
            self.decodes = not any(require_decoding(applied[name]) for name in applied if name not in self._media)
        if root.iter_arrow and self._decodes and not (wants_tables or self.decodes):
            part = Changed(part, lambda rows: rows if isinstance(rows, list) else self.to_rows(rows))
        elif root.iter_arrow and self._format == "torch":
            part = Changed(part, _in_single_precision)
        elif not root.iter_arrow:
            part = Changed(part, _as_table if wants_tables else as_list)
        part = Filtered(part, self._filters, list(dropped)) if self._filters else part
        self._part, self.units = part, part.units
        self.shuffled, self.endless = builder.shuffled, builder.endless
        self.repeats_rows = any(each.repeats_rows for each in part.walk())
        self._guessed_at_joins = builder.guesses.any_at_joins
        decodes_now = self._decodes and not self.decodes
        self.pure = not (decodes_now or any(each.runs_user_code for each in part.walk()))

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetStream, self._arguments

    @property
    def values_changed_since_format_1(self) -> bool:  # type: ignore[override]
        """Not under a map or filter. There the pass ends with the old values, so that its digests are compared."""
        return self.decodes or (self._format_1 is Format1.ROWS and self._reads_other_values)

    def format_1_rows(self, dropped: bool) -> Stream | None:
        return self._format_1_streams[dropped] if self._format_1_streams else None

    @cached_property
    def _format_1_streams(self) -> list[Stream]:
        has_csv = any(isinstance(part, CsvFiles) for part in self._part.walk())
        differs = has_csv or (self._format_1 is Format1.ROWS_AND_VALUES and self._reads_other_values)
        kinds = (self._format_1, Format1.LOST_ROWS) if differs else ()
        return [DatasetStream(self._arguments[0], each, self._origin) for each in kinds]

    @property
    def _format_1(self) -> Format1:
        has_user_steps = any(isinstance(part, Mapped) for part in self._part.walk())
        return Format1.ROWS_AND_VALUES if has_user_steps else Format1.ROWS

    @cached_property
    def _reads_other_values(self) -> bool:
        return self._guessed_at_joins or any(each.values_changed_since_format_1 for each in self._part.walk())

    @cached_property
    def content(self) -> str:
        """A digest of a little of a few files, which tells other data of the same names and sizes."""
        storages = [part.storage for part in self._part.walk() if part.storage]
        files = [(storage, index) for storage in storages for index in range(len(storage.paths))]
        chosen = files[:: -(-len(files) // _SAMPLED_FILES) or 1]
        each: Any = side_by_side if self._is_remote else map
        digests = list(each(lambda file: file[0].content_digest(file[1]), chosen))
        return f"{key(str(digests)):016x}" if chosen else ""

    @property
    def _is_remote(self) -> bool:
        return any(part.storage.is_remote for part in self._part.walk() if part.storage)

    def pins(self) -> dict[str, str]:
        return dict(self._origin.commits.found)

    def pinned(self, pins: dict[str, str]) -> Stream:
        if all(pins.get(name, commit) == commit for name, commit in self.pins().items()):
            return self
        if self._origin.reload:
            return self._origin.reload(pins)
        return open_stream(lambda: self._arguments[0], Commits(pins))

    def matches(self, identity: dict[str, Any]) -> bool:
        """Format 1 lacks the content, options and filters, and had more units where it split Parquet files."""
        own = {_CONTENT: self.content} | self.identity()
        if ROW_OPTIONS not in identity:
            own, identity = _without_filters(own), _without_filters(identity)
        if identity.get("units") != self.units:
            own["units"] = len(self.layout().format_1_units() or range(self.units))
        return {_CONTENT: self.content, ROW_OPTIONS: own[ROW_OPTIONS]} | identity == own

    def continues(self, identity: dict[str, Any]) -> bool:
        """Maps and filters may come and go."""
        pipelines = (str(each.get("pipeline")).split(" < ") for each in (identity, self.identity()))
        before, now = ([step for step in steps if not step.startswith(("map", "filter"))] for steps in pipelines)
        own = self.identity()
        as_now = _without_filters(identity) | {"pipeline": own["pipeline"]}
        as_now |= {FILTERS: own[FILTERS]} if FILTERS in own else {}
        return self.matches(as_now) and before == now

    def identity(self) -> dict[str, Any]:
        steps = " < ".join(part.label for part in self._part.walk() if part.label)
        if len(steps) > _SHOWN_CHARACTERS:
            steps = f"{steps[:_SHOWN_CHARACTERS]}... {key(steps):016x}"
        options = {part.row_options() for part in self._part.walk() if isinstance(part, Files)}
        identity = {"pipeline": steps, "units": self.units, ROW_OPTIONS: "; ".join(sorted(filter(None, options)))}
        of_parquet = {str(part.config.filters) for part in self._part.walk() if _is_filtered_parquet(part)}
        if self._filters or of_parquet:
            identity |= self._filters.identity if self._filters else identity_of("; ".join(sorted(of_parquet)))
        return identity | ({_CONTENT: self.content} if self.content else {})

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        return self.visit(Visit(unit), mark, size=size, pass_index=pass_index)

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        # A resume reads some rows again in the parts beneath, and their random draws must repeat. So the unit gets one
        # seed, from which each part derives its own for each place.
        seed, inner = mark or (0 if self.pure else random.getrandbits(52), None)
        for rows, after, trace in self._part.read(visit, inner, size, seed):
            yield Piece(rows, [seed, after], trace)

    def layout(self) -> Layout:
        layout = DatasetLayout(leaves) if (leaves := self._part.leaves()) else Layout(None)
        layout.is_remote = self._is_remote
        return layout

    def unit_name(self, unit: int) -> str:
        return self._part.name(unit)

    def files(self) -> Sequence[tuple[str, str]]:
        lists = [files for part in self._part.walk() if (files := part.files())]
        if len(lists) == 1:
            return lists[0]
        return [(f"{number}/{name}", size) for number, files in enumerate(lists) for name, size in files]

    def first_rows(self) -> Rows:
        filters = itertools.islice(_suspects(self._part), _COMPARED_PARTS)
        maps = itertools.islice(filter(_may_drop_rows, self._part.walk()), _COMPARED_PARTS)
        return [row for rows in [*map(_first_rows, filters), *map(_first_batch_if_resized, maps)] for row in rows]

    def leading_rows(self, unit: int) -> Rows:
        """Under a filter that keeps few, row by row would be slow."""
        if not self._filters:
            return super().leading_rows(unit)
        pieces = self.read(unit, None, size=_FILTERED_ROWS, pass_index=0)
        return next((piece.rows for piece in pieces if len(piece.rows)), [])

    def to_rows(self, table: Rows) -> list[Any]:
        if isinstance(table, list):
            encoded = ({name: row[name] for name in self._media if name in row} for row in table)
            return [
                row | self._media.decode_example(each, self._tokens) for row, each in zip(table, encoded, strict=True)
            ]
        if self._format is None:
            rows = as_list(table)
            return list(map(self._formatter.python_features_decoder.decode_row, rows)) if self._decodes else rows
        return [self._formatter.format_row(table.slice(index, 1)) for index in range(len(table))]


def open_stream(
    load: Callable[[], Selection], commits: Commits, reload: Callable[[dict[str, str]], Stream] | None = None
) -> DatasetStream:
    """The stream of the data set that `load` gives."""
    with one_listing():
        selection = retrying(load)
        with same_reads():
            stream = retrying(lambda: DatasetStream(selection, None, Origin(commits, reload)))
            retrying(stream.identity)
    return stream


def _without_filters(identity: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in identity.items() if name != FILTERS}


def _is_filtered_parquet(part: Part) -> TypeGuard[ParquetFiles]:
    return isinstance(part, ParquetFiles) and part.config.filters is not None


def _suspects(part: Part) -> Iterator[Part]:
    """The topmost parts that may give each rank other rows: filters, generators and local files."""
    if part.may_split_by_rank and part.units:
        yield part
    else:
        for child in part.children:
            yield from _suspects(child)


def _may_drop_rows(part: Part) -> bool:
    """Whether a part is a batched map. One without a batch size is left out, as its first batch is all of the data."""
    return part.label.startswith("map(") and part.label != "map(None)" and part.units > 0


def _first_batch_if_resized(part: Part) -> list[Any]:
    """Nothing from a map that keeps the number of rows, or from one that gives other rows at each run."""
    batches = (next(part.read(Visit(0), None, 1, 0), Piece([], [0, None])) for _ in range(2))
    rows, (given, _), _ = next(batches)
    if len(rows) == given or digest(rows) != digest(next(batches).rows):
        return []
    return [{"rows": len(rows), "digest": digest(rows)}]


def _first_rows(part: Part) -> list[Any]:
    pieces = itertools.islice(part.read(Visit(0), None, _COMPARED_ROWS, 0), _COMPARED_PIECES)
    return next((as_list(found[:_COMPARED_ROWS]) for found, *_ in pieces if len(found)), [])


def _as_table(rows: Rows) -> Rows:
    return pa.Table.from_pylist(cast_to_python_objects(as_list(rows), only_1d_for_numpy=True))


def _in_single_precision(table: Any) -> Rows:
    """The torch format gives float32, with or without a `collate_fn`."""
    schema = pa.schema(field.with_type(_single(field.type)) for field in table.schema)
    return table if schema == table.schema else table.cast(schema)


def _single(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field.with_type(_single(kind.value_type)), getattr(kind, "list_size", -1))
    return pa.float32() if pa.types.is_floating(kind) else kind
