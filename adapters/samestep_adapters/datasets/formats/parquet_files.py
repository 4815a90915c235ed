"""Reads Parquet files, a few rows at a time."""

import contextlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from samestep.errors import DataError
from samestep.rows.filters import Filters
from samestep.runtime.faults import is_damage
from samestep.sources import Piece, StoredFile, Trace, Visit
from samestep_adapters.datasets.formats.files import CHUNK_BYTES, Files
from samestep_adapters.datasets.formats.schemas import has_unknown_type, merged
from samestep_adapters.datasets.parts.pieces import cut
from samestep_adapters.datasets.parts.traces import trace_after
from samestep_adapters.datasets.storage import FIRST_REQUEST_BYTES, Storage
from samestep_adapters.datasets.storage.remote_file import RemoteFile

# These decided the units of format 1.
_SPLIT_BELOW_FILES = 64
_MOST_UNITS = 256
_LEAST_ROWS = 128

_MEASURED_FOOTERS, _PAGE_VALUES, _PAGE_BYTES = 4, 1024, 1 << 20
_MOST_HELD_BYTES = 32 << 20
_MOST_FOOTERS_FOR_NULLS = 16
_PLACE = "samestep: place in the piece"
_REQUEST_BYTES = 4 << 20
_LOCAL_BUFFER_BYTES = 64 << 10


class ParquetFiles(Files):
    """A unit is a file, or what `reshard()` chose of one. A range of bytes holds the row groups that begin in it."""

    label = "parquet"
    _row_groups: Sequence[Sequence[int] | None] = ()
    _all_files: int | None = None

    def __init__(
        self, storage: Storage, builder: Any, features: Any, columns: list[str] | None, _: object = None
    ) -> None:
        self._footers: dict[int, Any] = {}
        super().__init__(storage, builder, features, columns or builder.config.columns)
        filters = self.config.filters
        self._filter = pq.filters_to_expression(filters) if isinstance(filters, list) else filters
        self._row_groups = [None] * self.units

    def divide(self, row_groups: Sequence[Sequence[int] | None], all_files: int | None) -> None:
        """`row_groups` holds what `reshard()` chose in each file. Without `all_files` format 1 split none."""
        self._row_groups, self._all_files = row_groups, all_files

    def files(self) -> Sequence[tuple[str, str]]:
        if not any(self._row_groups):
            return super().files()
        pairs = zip(super().files(), self._row_groups, strict=True)
        return [(f"{name} {list(groups or ())}", size) for (name, size), groups in pairs]

    def stored_files(self) -> list[StoredFile]:
        files, shards = super().stored_files(), Counter(self.storage.paths) if any(self._row_groups) else {}
        for unit, groups in enumerate(self._row_groups):
            if groups:
                path, signature, size = files[unit]
                files[unit] = StoredFile(
                    f"{path} {list(groups)}", signature, size and size // shards[self.storage.paths[unit]]
                )
        return files

    def name(self, unit: int) -> str:
        if not (groups := self._row_groups[unit]):
            return self.storage.name(unit)
        span = f"group {groups[0]}" if len(groups) == 1 else f"groups {groups[0]} to {groups[-1]}"
        return f"{self.storage.name(unit)}, row {span}"

    def is_divisible(self, unit: int) -> bool:
        return self.storage.is_plain(unit) and not self._row_groups[unit]

    def borders(self, unit: int) -> Sequence[int]:
        return [] if (footer := self._kept_footer(unit)) is None else self._starts(unit, footer)[:-1]

    def open_bytes(self) -> int:
        """A reader holds a page of each column as stored and as decoded, and its dictionary.

        Arrow's writer ends a page only after a batch of values, however long they are. So for a row group of few pages
        it takes less memory to hold all its rows.
        """
        sizes = []
        for footer in self.storage.each(self._kept_footer, range(0, self.units, -(-self.units // _MEASURED_FOOTERS))):
            if footer is not None and footer.num_row_groups:
                columns = self._columns_to_read(footer.schema.to_arrow_schema().names)
                chunks = _chunks(footer, [0], columns)
                is_whole = _is_held_whole(footer, 0, columns)
                sizes.append(sum(c.total_uncompressed_size if is_whole else 3 * _page_bytes(c) for c in chunks))
        return sum(sizes) // max(len(sizes), 1)

    def rows_before(self, visit: Visit) -> int | None:
        if not (visit.start or self._row_groups[visit.unit]):
            return 0
        if (footer := self._kept_footer(visit.unit)) is None or not (groups := self._groups(visit, footer)):
            return None
        return sum(footer.row_group(group).num_rows for group in range(groups[0]))

    def format_1_units(self) -> list[Visit] | None:
        """Few files were split into runs of row groups."""
        if not self._all_files or self._all_files >= _SPLIT_BELOW_FILES:
            return None
        visits = []
        self.storage.each(self._kept_footer, [unit for unit, chosen in enumerate(self._row_groups) if not chosen])
        for unit, chosen in enumerate(self._row_groups):
            cuts = [] if chosen else self._format_1_cuts(unit, _MOST_UNITS // self._all_files)
            visits += [Visit(unit, start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        return visits

    def infer_schema(self) -> pa.Schema:
        footers = (self._kept_footer(index) for index in range(len(self.storage.paths)))
        schemas = (footer.schema.to_arrow_schema() for footer in footers if footer is not None and footer.num_rows)
        schema = next(schemas, pa.schema([]))
        for _ in range(_MOST_FOOTERS_FOR_NULLS):
            if any(map(has_unknown_type, schema.types)):
                schema = merged([schema, next(schemas, schema)]).with_metadata(schema.metadata or {})
        return schema

    def pieces(self, visit: Visit, mark: Any, size: int) -> Iterator[Piece]:
        """The mark counts the rows that were read."""
        unit, count = visit.unit, mark or 0
        if self.storage.sizes[unit] == 0:
            return
        try:
            with self._open(unit) as file:
                is_all = not (visit.start or visit.stop or self._row_groups[unit] or self.columns or self.declared)
                if is_all and isinstance(file, RemoteFile) and file.size <= FIRST_REQUEST_BYTES:
                    file.hold(0, file.size)
                footer = self._footers.get(unit) or _read_footer(file, self._footer_bytes)
                groups, starts = self._groups(visit, footer), self._starts(unit, footer)
                ends = list(accumulate(footer.row_group(group).num_rows for group in groups))
                tables, row_bytes = (
                    self._tables(file, footer, groups, count, size),
                    starts[-1] / max(footer.num_rows, 1),
                )
                for table, *_ in cut(lambda _: map(Piece, tables), None, size, visit.piece_bytes):
                    count += len(table)
                    reach = starts[groups[min(bisect_left(ends, count), len(groups) - 1)] + 1]
                    yield Piece(table, count, Trace(len(table) * row_bytes, reach) if self.is_divisible(unit) else None)
        except pa.ArrowInvalid:
            if self.config.on_bad_files == "error":
                raise

    def finished(self, piece: Piece) -> Piece:
        table: Any = piece.rows
        if self._filter is None:
            return Piece(self.conformed(table), *piece[1:])
        places = (
            np.flatnonzero(self._filter.verdicts(table)) if isinstance(self._filter, Filters) else self._kept(table)
        )
        return Piece(self.conformed(table.take(places)), piece.mark, trace_after(piece.trace, len(places), places))

    def _kept(self, table: pa.Table) -> Any:
        """The places of the rows that pass the filters of a script's `load_dataset`."""
        try:
            rows = pyarrow.dataset.dataset(table.append_column(_PLACE, pa.array(np.arange(len(table)))))
            return rows.to_table([_PLACE], filter=self._filter, use_threads=False)[_PLACE].to_numpy()
        except pa.ArrowException as error:
            raise DataError(f"`filters` does not fit its columns {table.column_names}: {error!s:.200}") from None

    def _starts(self, unit: int, footer: Any) -> list[int]:
        """About where each row group begins, and where the last one ends. They follow from the row counts alone."""
        count = footer.num_row_groups
        rows = [0, *accumulate(footer.row_group(group).num_rows for group in range(count))]
        room = max((self.storage.sizes[unit] or 0) - count, 0)
        return [group + room * before // max(rows[-1], 1) for group, before in enumerate(rows)]

    def _groups(self, visit: Visit, footer: Any) -> Sequence[int]:
        if not (visit.start or visit.stop):
            return self._row_groups[visit.unit] or range(footer.num_row_groups)
        starts = self._starts(visit.unit, footer)[:-1]
        return range(bisect_left(starts, visit.start), bisect_left(starts, visit.stop or math.inf))

    def _open(self, index: int) -> Any:
        if self.storage.is_local(index) and "::" not in self.storage.paths[index]:
            return pa.OSFile(self.storage.paths[index])
        return self.storage.open(index, buffer_bytes=0)

    def _kept_footer(self, index: int) -> Any:
        """None for a damaged file, which fails when it is read."""
        if index not in self._footers and self.storage.sizes[index]:
            name = self.storage.name(index)
            with contextlib.suppress(DataError), self.storage.naming_errors(name), self._open(index) as file:
                self._footers[index] = _read_footer(file, 0)
        return self._footers.get(index)

    @property
    def _footer_bytes(self) -> int:
        """A guess. The footers of one data set tend to be alike."""
        return min((footer.serialized_size for footer in list(self._footers.values())[:_MEASURED_FOOTERS]), default=0)

    def _format_1_cuts(self, unit: int, most: int) -> list[int]:
        if (footer := self._kept_footer(unit)) is None:
            return []
        least, starts = max(footer.num_rows / most, _LEAST_ROWS), self._starts(unit, footer)
        runs = _runs(range(footer.num_row_groups), lambda group: footer.row_group(group).num_rows, least)
        return [starts[run[0]] for run in runs[1:]]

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
        batch_rows = min(max(2 * CHUNK_BYTES * first.num_rows // max(first.total_byte_size, 1), 1), 8 * size)
        batch_rows = 1 << (batch_rows.bit_length() - 1)
        sizes = {group: footer.row_group(group).total_byte_size for group in left}
        runs = _runs(left, sizes.__getitem__, FIRST_REQUEST_BYTES)[:1] if remote else []
        for run in runs + _runs(left[sum(map(len, runs)) :], sizes.__getitem__, _REQUEST_BYTES):
            if remote:
                _hold(file, footer, run, columns)
            batches = _batches(reader, batch_rows, run, columns)
            if _is_held_whole(footer, run[0], columns):
                batches = chain.from_iterable(_whole_group(reader, batch_rows, group, columns) for group in run)
            for batch in batches:
                if len(batch) > skip:
                    yield pa.Table.from_batches([batch[skip:]])
                skip = max(skip - len(batch), 0)

    def _columns_to_read(self, names: list[str]) -> list[str] | None:
        """None for all of them."""
        if not (self.columns or self.declared):
            return None
        # An expression tells the columns that it reads only in its text.
        filtered = self._filter.columns(names) if isinstance(self._filter, Filters) else str(self._filter)
        needed = [name for name in names if name in self.features or (self._filter is not None and name in filtered)]
        return needed if 0 < len(needed) < len(names) else None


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


def _page_bytes(chunk: Any) -> int:
    size: int = chunk.total_uncompressed_size
    return int(min(size, max(size * _PAGE_VALUES // max(chunk.num_values, 1), _PAGE_BYTES)))


def _is_held_whole(footer: Any, group: int, columns: list[str] | None) -> bool:
    chunks = _chunks(footer, [group], columns)
    has_large_pages = any(c.num_values <= 3 * _PAGE_VALUES and c.total_uncompressed_size > _PAGE_BYTES for c in chunks)
    return has_large_pages and sum(chunk.total_uncompressed_size for chunk in chunks) <= _MOST_HELD_BYTES


def _whole_group(reader: Any, batch_rows: int, group: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    """After an error it is read again in batches, so that the rows before any damage are kept."""
    try:
        batches: list[pa.RecordBatch] = reader.read_row_group(group, columns, use_threads=False).to_batches()
        return iter(batches)
    except Exception as error:
        if not is_damage(error):
            raise
    return _batches(reader, batch_rows, [group], columns)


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


def _read_footer(file: Any, expected_bytes: int) -> Any:
    if not isinstance(file, RemoteFile):
        return pq.read_metadata(file)
    # Arrow would fetch the last 64 KiB, whatever the footer's length.
    file.hold(max(file.size - 8 - expected_bytes - expected_bytes // 32, 0), file.size)
    file.seek(max(file.size - 8, 0))
    tail = file.read()
    length = int.from_bytes(tail[:4], "little") if tail.endswith(b"PAR1") else 0
    file.seek(max(file.size - 8 - length, 0))
    return pq.read_metadata(pa.BufferReader(b"PAR1" + file.read(length) + tail))


def _chunks(footer: Any, groups: list[int], columns: list[str] | None) -> list[Any]:
    chunks = [footer.row_group(group).column(column) for group in groups for column in range(footer.num_columns)]
    return [chunk for chunk in chunks if not columns or chunk.path_in_schema.partition(".")[0] in columns] or chunks


def _hold(file: RemoteFile, footer: Any, run: list[int], columns: list[str] | None) -> None:
    """Fetch small row groups in one request, not one for each of their columns, if little of that is wasted."""
    chunks = _chunks(footer, run, columns)
    starts = [min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset) for chunk in chunks]
    stop = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))
    wanted = sum(chunk.total_compressed_size for chunk in chunks)
    if stop - min(starts) <= min(2 * _REQUEST_BYTES, 1.05 * wanted):
        file.hold(min(starts), stop)
