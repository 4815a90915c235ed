"""Reads Parquet files, a few rows at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from samestep.errors import DataError
from samestep.runtime.faults import is_damage
from samestep.sources import Piece
from samestep_adapters.datasets.formats.files import CHUNK_BYTES, Files
from samestep_adapters.datasets.formats.schemas import has_unknown_type, merged
from samestep_adapters.datasets.parts.pieces import cut
from samestep_adapters.datasets.storage import Storage
from samestep_adapters.datasets.storage.remote_file import RemoteFile

# These decide the units, and so the order.
_SPLIT_BELOW_FILES = 64
_MOST_UNITS = 256
_LEAST_ROWS = 128

_MOST_FOOTERS_FOR_NULLS = 16
_REQUEST_BYTES = 4 << 20
_LOCAL_BUFFER_BYTES = 64 << 10


class ParquetFiles(Files):
    """A unit is a file. Where there are few, it is a run of row groups, which costs reading every footer at once."""

    label = "parquet"
    _row_groups: Sequence[Sequence[int] | None] = ()

    def __init__(
        self, storage: Storage, builder: Any, features: Any, columns: list[str] | None, _: object = None
    ) -> None:
        self._footers: dict[int, Any] = {}
        super().__init__(storage, builder, features, columns or builder.config.columns)
        filters = self.config.filters
        self._filter = pq.filters_to_expression(filters) if isinstance(filters, list) else filters
        self._units: list[tuple[int, Sequence[int] | None]] = [(index, None) for index in range(self.units)]

    def divide(self, row_groups: Sequence[Sequence[int] | None], all_files: int | None) -> None:
        """Set the units. `row_groups` holds what `reshard()` chose in each file; without `all_files` none is split."""
        self._units, self._row_groups = [], row_groups
        for index, groups in enumerate(row_groups):
            if groups is None and all_files and all_files < _SPLIT_BELOW_FILES:
                self._units += [(index, run) for run in self._split(index, _MOST_UNITS // all_files)]
            else:
                self._units.append((index, groups))
        self.units = len(self._units)

    def files(self) -> Sequence[tuple[str, str]]:
        if not any(self._row_groups):
            return super().files()
        pairs = zip(super().files(), self._row_groups, strict=True)
        return [(f"{name} {list(groups or ())}", size) for (name, size), groups in pairs]

    def file_of(self, unit: int) -> int:
        return self._units[unit][0]

    def name(self, unit: int) -> str:
        index, groups = self._units[unit]
        if not groups:
            return self.storage.name(index)
        span = f"group {groups[0]}" if len(groups) == 1 else f"groups {groups[0]} to {groups[-1]}"
        return f"{self.storage.name(index)}, row {span}"

    def locate(self, unit: int, row: int) -> tuple[str, int]:
        index, groups = self._units[unit]
        if not groups or self._filter is not None or (footer := self._kept_footer(index)) is None:
            return super().locate(unit, row)
        return self.storage.name(index), row + sum(footer.row_group(group).num_rows for group in range(groups[0]))

    def infer_schema(self) -> pa.Schema:
        footers = (self._kept_footer(index) for index in range(len(self.storage.paths)))
        schemas = (footer.schema.to_arrow_schema() for footer in footers if footer is not None and footer.num_rows)
        schema = next(schemas, pa.schema([]))
        for _ in range(_MOST_FOOTERS_FOR_NULLS):
            if any(map(has_unknown_type, schema.types)):
                schema = merged([schema, next(schemas, schema)]).with_metadata(schema.metadata or {})
        return schema

    def pieces(self, unit: int, mark: Any, size: int) -> Iterator[Piece]:
        """The mark counts the unit's rows before any filter."""
        (index, groups), count = self._units[unit], mark or 0
        if self.storage.sizes[index] == 0:
            return
        try:
            with self._open(index) as file:
                footer = self._footers.get(index) or _read_footer(file)
                tables = self._tables(file, footer, groups or range(footer.num_row_groups), count, size)
                for table, _ in cut(lambda _: map(Piece, tables), None, size):
                    count += len(table)
                    yield Piece(self.conformed(self._filtered(table)), count)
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
            name = self.storage.name(index)
            with contextlib.suppress(DataError), self.storage.naming_errors(name), self._open(index) as file:
                self._footers[index] = _read_footer(file)
        return self._footers.get(index)

    def _split(self, index: int, most: int) -> Sequence[Sequence[int] | None]:
        if (footer := self._kept_footer(index)) is None:
            return [None]
        least = max(footer.num_rows / most, _LEAST_ROWS)
        runs = _runs(range(footer.num_row_groups), lambda group: footer.row_group(group).num_rows, least)
        return runs if len(runs) > 1 else [None]

    def _tables(self, file: Any, footer: Any, groups: Sequence[int], skip: int, size: int) -> Iterator[pa.Table]:
        left: list[int] = []
        for group in groups:
            if (length := footer.row_group(group).num_rows) > (0 if left else skip):
                left.append(group)
            elif not left:
                skip -= length
        if not left:
            return
        remote = isinstance(file, RemoteFile)
        buffer_bytes = _REQUEST_BYTES if remote else _LOCAL_BUFFER_BYTES
        reader = pq.ParquetFile(file, metadata=footer, buffer_size=buffer_bytes, pre_buffer=False)
        columns, first = self._columns_to_read(reader.schema_arrow.names), footer.row_group(left[0])
        # Arrow keeps buffers as large as a batch for each open file, so long rows are decoded a few at a time.
        batch_rows = min(max(CHUNK_BYTES * first.num_rows // max(first.total_byte_size, 1), 1), 8 * size)
        batch_rows = 1 << (batch_rows.bit_length() - 1)
        for run in _runs(left, lambda group: footer.row_group(group).total_byte_size, _REQUEST_BYTES):
            if remote:
                _hold(file, footer, run, columns)
            for batch in _batches(reader, batch_rows, run, columns):
                if len(batch) > skip:
                    yield pa.Table.from_batches([batch[skip:]])
                skip = max(skip - len(batch), 0)

    def _columns_to_read(self, names: list[str]) -> list[str] | None:
        """None for all of them."""
        if not (self.columns or self.declared):
            return None
        # An expression tells the columns that it reads only in its text.
        needed = [
            name for name in names if name in self.features or (self._filter is not None and name in str(self._filter))
        ]
        return needed if 0 < len(needed) < len(names) else None

    def _filtered(self, table: pa.Table) -> pa.Table:
        if self._filter is None:
            return table
        try:
            return pyarrow.dataset.dataset(table).to_table(filter=self._filter, use_threads=False)
        except pa.ArrowException as error:
            raise DataError(f"`filters` does not fit its columns {table.column_names}: {error!s:.200}") from None


def _batches(reader: Any, batch_rows: int, run: list[int], columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    done = 0
    try:
        for batch in reader.iter_batches(batch_rows, run, columns, use_threads=False):
            done += len(batch)
            yield batch
    except Exception as error:
        # A batch can span row groups, so the failed one may have begun with good rows.
        for group in run if is_damage(error) else ():
            for batch in reader.iter_batches(batch_rows, [group], columns, use_threads=False):
                yield batch[done:]
                done = max(done - len(batch), 0)
        raise


def _runs(groups: Sequence[int], weight: Callable[[int], int], least: float) -> list[list[int]]:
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


def _hold(file: RemoteFile, footer: Any, run: list[int], columns: list[str] | None) -> None:
    """Fetch small row groups in one request, not one for each of their columns, if little of that is wasted."""
    chunks = [footer.row_group(group).column(column) for group in run for column in range(footer.num_columns)]
    chunks = [chunk for chunk in chunks if not columns or chunk.path_in_schema.partition(".")[0] in columns] or chunks
    starts = [min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset) for chunk in chunks]
    stop = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))
    wanted = sum(chunk.total_compressed_size for chunk in chunks)
    if stop - min(starts) <= min(2 * _REQUEST_BYTES, 1.05 * wanted):
        file.hold(min(starts), stop)
