"""Reads Parquet files, a few rows at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from samestep.errors import DataError
from samestep.sources import Piece
from samestep_adapters.datasets.files import CHUNK_BYTES, Files
from samestep_adapters.datasets.schemas import conform, refuse_other_columns
from samestep_adapters.datasets.storage import RemoteFile, Storage

# These decide the units, and so the order.
_SPLIT_BELOW_FILES = 64
_MOST_UNITS = 256
_LEAST_ROWS = 128

_REQUEST_BYTES = 4 << 20


class ParquetFiles(Files):
    """A unit is a file. Where there are few, it is a run of row groups, which costs reading every footer at once."""

    def __init__(
        self,
        storage: Storage,
        builder: Any,
        columns: list[str] | None,
        row_groups: Sequence[Sequence[int] | None] = (),
        all_files: int = 0,
    ) -> None:
        row_groups = row_groups or [None] * len(storage.paths)
        self._footers: dict[int, Any] = {}
        super().__init__(storage, builder, columns)
        filters = self.config.filters
        self._filter = pq.filters_to_expression(filters) if isinstance(filters, list) else filters
        self._units: list[tuple[int, Sequence[int] | None]] = []
        for index, groups in enumerate(row_groups):
            if groups is None and 0 < all_files < _SPLIT_BELOW_FILES:
                self._units += [(index, run) for run in self._split(index, _MOST_UNITS // all_files)]
            else:
                self._units.append((index, groups))
        self.units, self.label = len(self._units), "parquet"
        if any(row_groups):
            self._files = [
                (f"{name} {list(groups or ())}", size)
                for (name, size), groups in zip(storage.files(), row_groups, strict=True)
            ]

    def name(self, unit: int) -> str:
        index, groups = self._units[unit]
        if not groups:
            return self.storage.name(index)
        span = f"group {groups[0]}" if len(groups) == 1 else f"groups {groups[0]} to {groups[-1]}"
        return f"{self.storage.name(index)}, row {span}"

    def infer_schema(self) -> pa.Schema:
        footers = (self._kept_footer(index) for index in range(len(self.storage.paths)))
        schemas = (footer.schema.to_arrow_schema() for footer in footers if footer is not None and footer.num_rows)
        return next(schemas, pa.schema([]))

    def pieces(self, unit: int, mark: Any, size: int) -> Iterator[Piece]:
        index, groups = self._units[unit]
        if self.storage.sizes[index] == 0:
            return
        try:
            with self._open(index) as file:
                yield from self._read(file, self._footers.get(index) or _read_footer(file), groups, mark or 0, size)
        except pa.ArrowInvalid:
            if self.config.on_bad_files == "error":
                raise

    def _open(self, index: int) -> Any:
        if self.storage.is_local(index) and "::" not in self.storage.paths[index]:
            return pa.OSFile(self.storage.paths[index])
        return self.storage.open(index, buffer_bytes=0)

    def _kept_footer(self, index: int) -> Any:
        """None for a damaged file, which fails when it is read."""
        if index not in self._footers and self.storage.sizes[index]:
            with contextlib.suppress(DataError), self.storage.naming_errors(self.storage.name(index)):
                with self._open(index) as file:
                    self._footers[index] = _read_footer(file)
        return self._footers.get(index)

    def _split(self, index: int, most: int) -> Sequence[Sequence[int] | None]:
        if (footer := self._kept_footer(index)) is None:
            return [None]
        least = max(footer.num_rows / most, _LEAST_ROWS)
        runs = _runs(range(footer.num_row_groups), lambda group: footer.row_group(group).num_rows, least)
        return runs if len(runs) > 1 else [None]

    def _read(self, file: Any, footer: Any, groups: Sequence[int] | None, mark: int, size: int) -> Iterator[Piece]:
        """The mark counts the unit's rows before any filter."""
        groups = range(footer.num_row_groups) if groups is None else groups
        lengths = [footer.row_group(group).num_rows for group in groups]
        starts = dict(zip(groups, itertools.accumulate(lengths, initial=0), strict=False))
        groups = [
            group for group, length in zip(groups, lengths, strict=True) if length and starts[group] + length > mark
        ]
        if not groups:
            return
        remote = isinstance(file, RemoteFile)
        reader = pq.ParquetFile(
            file, metadata=footer, buffer_size=_REQUEST_BYTES if remote else CHUNK_BYTES, pre_buffer=False
        )
        names = reader.schema_arrow.names
        if not (self.columns or self.config.columns or self.declared):
            refuse_other_columns(names, self.schema)
        needed = self.schema.names if self._filter is None else self._with_filtered(names)
        columns = None if set(names) <= set(needed) else [name for name in names if name in needed] or None
        first = footer.row_group(groups[0])
        batch_rows = size * max(CHUNK_BYTES * first.num_rows // max(first.total_byte_size * size, 1), 1)
        for run in _runs(groups, lambda group: footer.row_group(group).total_byte_size, _REQUEST_BYTES):
            if remote and columns is None:
                _hold(file, footer, run)
            count = starts[run[0]]
            for batch in reader.iter_batches(min(batch_rows, 8 * size), run, columns, use_threads=False):
                start, count = count, count + len(batch)
                if count > mark:
                    table = pa.Table.from_batches([batch[max(mark - start, 0) :]])
                    if self._filter is not None:
                        table = pyarrow.dataset.dataset(table).to_table(filter=self._filter, use_threads=False)
                    yield Piece(conform(table, self.schema, declared=self.declared), count)

    def _with_filtered(self, names: list[str]) -> list[str]:
        """The wanted columns and those that the filter reads. An expression tells its columns only in its text."""
        return [name for name in names if name in self.schema.names or name in str(self._filter)]


def _runs(groups: Sequence[int], weight: Any, least: float) -> list[list[int]]:
    """Neighbours merged until they weigh at least `least`."""
    runs: list[list[int]] = []
    total = least
    for group in groups:
        if total >= least:
            runs.append([])
            total = 0
        runs[-1].append(group)
        total += weight(group)
    return runs


def _read_footer(file: Any) -> Any:
    if not isinstance(file, RemoteFile):
        return pq.read_metadata(file)
    # Arrow would fetch the last 64 KiB, whatever the footer's length.
    file.seek(max(file.size - 8, 0))
    tail = file.read()
    length = int.from_bytes(tail[:4], "little") if tail.endswith(b"PAR1") else 0
    file.seek(max(file.size - 8 - length, 0))
    return pq.read_metadata(pa.BufferReader(b"PAR1" + file.read(length) + tail))


def _hold(file: RemoteFile, footer: Any, run: list[int]) -> None:
    """Fetch small row groups in one request, not one for each of their columns."""
    chunks = [footer.row_group(group).column(column) for group in run for column in range(footer.num_columns)]
    starts = [min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset) for chunk in chunks]
    stop = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))
    if stop - min(starts) <= 2 * _REQUEST_BYTES:
        file.hold(min(starts), stop)
