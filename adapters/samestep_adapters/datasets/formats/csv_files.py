"""Reads CSV files. pandas splits them into cells, with the builder's options, and guesses no types."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from samestep.errors import Damaged, DataError
from samestep.rows.columns import untyped
from samestep.rows.objects import exact
from samestep.sources import Piece
from samestep_adapters.datasets.formats.csv_cells import Cells
from samestep_adapters.datasets.formats.line_files import SAMPLE_BYTES, LineFiles
from samestep_adapters.datasets.formats.schemas import REMEDY, require_known_column
from samestep_adapters.datasets.parts import Format1
from samestep_adapters.datasets.parts.pieces import counted

_CellsByName = dict[str, list[Any]]
_CHUNK_ROWS = 2048
SEPARATORS = ",\t;|"
_DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*,\d+")
_SHAPE = "If the header comes later, pass `skiprows`; otherwise check `sep` and the quotes, or pass `column_names`."


class CsvFiles(LineFiles):
    """A column holds numbers or booleans if all of its sampled cells do. Text beyond the sample stays text."""

    label = "csv"
    values_changed_since_format_1 = True

    def infer_schema(self) -> pa.Schema:
        cells: dict[str, set[str]] = {}
        budgets = self.budgets(less_if_remote=self.has_format_1_values)
        if self.storage.total_bytes <= SAMPLE_BYTES and not self.has_format_1_values:
            budgets = {index: SAMPLE_BYTES for index, size in enumerate(self.storage.sizes) if size != 0}
        for columns in self.sample(self._columns_at_start, budgets):
            # A file with other names is refused when it is read.
            if self.columns or columns.keys() <= cells.keys() or columns.keys() >= cells.keys():
                for name, found in columns.items():
                    cells.setdefault(name, set()).update(found)
        return pa.schema({name: self._cells(name).type_of(found) for name, found in cells.items()})

    def _cells(self, name: str) -> Cells:
        return Cells(self.config, name, as_format_1=self.has_format_1_values)

    def parse(self, file: IO[bytes], mark: Any, stop: int | None) -> Iterator[Piece]:
        return map(Piece, map(self._table, self._columns(file, itertools.repeat(_CHUNK_ROWS))))

    def _parse(self, unit: int, member: str | None, mark: Any) -> Iterator[Piece]:
        return counted(self._tables(unit, member), mark)

    def _tables(self, unit: int, member: str | None) -> Iterator[pa.Table]:
        chunks = rows = 0
        with contextlib.suppress(pd.errors.ParserError):
            for table, *_ in super()._parse(unit, member, None):
                chunks += 1
                yield table
            return
        # pandas loses the rows of a chunk that has a bad one, so that chunk is read again row by row.
        sizes = itertools.chain([_CHUNK_ROWS] * chunks, itertools.repeat(1))
        try:
            with self.storage.open(unit, member) as file:
                for columns in itertools.islice(self._columns(file, sizes), chunks, None):
                    rows += 1
                    yield self._table(columns)
        except pd.errors.ParserError as error:
            if chunks or rows or "EOF inside string" in str(error):
                raise Damaged(f"{str(error).strip()}. Repair or remove that line.") from None
            raise DataError(f"{str(error).strip()}. {_SHAPE}") from None

    def _columns_at_start(self, file: IO[bytes], budget: int) -> Iterator[_CellsByName]:
        head = b""
        for chunk, _ in self.chunks(file, 0, budget):
            head += chunk
            if head.count(self.config.quotechar.encode()) % 2 == 0 or len(head) >= 64 * budget:
                break
        with contextlib.suppress(pd.errors.ParserError):
            # Small chunks first, so that an early bad row does not hide the rows before it.
            sizes = (min(1 << power, _CHUNK_ROWS) for power in itertools.count())
            yield from (found for found in self._split(iter([head]), sizes) if any(found.values()))

    def _columns(self, file: IO[bytes], sizes: Iterator[int]) -> Iterator[_CellsByName]:
        return self._split((chunk for chunk, _ in self.chunks(file, 0)), sizes)

    def _split(self, chunks: Iterator[bytes], sizes: Iterator[int]) -> Iterator[_CellsByName]:
        """Each column's cells as they are written, for `sizes` rows at a time."""
        lines = _Lines(chunks, is_terminator_given=bool(self.config.lineterminator))
        options = self.config.pd_read_csv_kwargs | {"encoding": None, "memory_map": False, "chunksize": _CHUNK_ROWS}
        options |= {"sep": self._separator(lines.start), "na_filter": False, "converters": None}
        options["index_col"] = False if self.config.index_col is False else None
        if options.get("engine") in (None, "c") and options["sep"] and len(options["sep"]) == 1:
            options["low_memory"] = False
        size = 1
        try:
            with (
                contextlib.suppress(pd.errors.EmptyDataError, StopIteration),
                pd.read_csv(lines, dtype=object, **options) as frames,
            ):
                for size in sizes:
                    yield self._checked(frames.get_chunk(size), options["sep"])
        except pd.errors.ParserError:
            if lines.error is None or size > 1:
                raise
        if lines.error:
            raise lines.error

    def _separator(self, start: bytes) -> Any:
        """Unless one is given, the usual separator that the header has."""
        config = self.config
        if (
            "sep" in self.given_options
            or config.sep != ","
            or config.delimiter
            or config.names
            or config.header not in ("infer", 0)
        ):
            return config.sep
        quote = re.escape(config.quotechar)
        unquoted = re.sub(f"{quote}[^{quote}]*{quote}", "quoted", start[: 64 << 10].decode(errors="replace"))
        lines = [line for line in unquoted.splitlines() if line.strip()]
        lines = lines[config.skiprows if isinstance(config.skiprows, int) else 0 :]
        lines = [line for line in lines if not (config.comment and line.startswith(config.comment))]
        widths = {sep: [line.count(sep) + 1 for line in lines[:2]] for sep in SEPARATORS}
        found = [sep for sep in SEPARATORS if lines and widths[sep][0] > 1]
        fitting = [sep for sep in found if widths[sep][0] == widths[sep][-1]] or found[:1]
        if len(fitting) > 1:
            raise DataError(f"Its header {lines[0][:80]!r} could be split at any of {fitting}. Pass `sep`.")
        return "," if not fitting or ("," in found and widths[","][0] > widths[","][-1]) else fitting[0]

    def _checked(self, frame: Any, sep: str) -> _CellsByName:
        """The columns under the real header, without the empty one that a separator at each line's end gives."""
        columns = {str(name): values.to_numpy(na_value="").tolist() for name, values in frame.items()}
        names, config = list(columns), self.config
        if len(names) == 1 and (others := [each for each in SEPARATORS if each in names[0] and each != sep]):
            raise DataError(
                f"Its header {names[0][:80]!r} is one column. Pass sep={others[0]!r} if that separates them."
            )
        if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
            raise DataError(f"Its header {names} has a space after each separator. Pass skipinitialspace=True.")
        unnamed = [name for place, name in enumerate(names) if place and name == f"Unnamed: {place}"]
        has_index = config.index_col is None and len(frame) and not isinstance(frame.index, pd.RangeIndex)
        if has_index or any(any(columns[name]) for name in unnamed):
            raise DataError(f"Its rows have fields that its first line does not name: {names}. {_SHAPE}")
        if sep != config.sep and config.decimal == ".":
            for cell in filter(_DECIMAL_COMMA.fullmatch, itertools.chain.from_iterable(columns.values())):
                raise DataError(f"Pass decimal=',' if its cell {cell!r} is a number, or sep={sep!r} if it is text.")
        if config.index_col is not None and config.index_col is not False:  # A named index is data.
            unnamed.append("Unnamed: 0")
        return {name: cells for name, cells in columns.items() if name not in unnamed}

    def _table(self, columns: _CellsByName) -> pa.Table:
        readers = {name: self._cells(name) for name in columns}
        if not (count := len(next(iter((columns := self._wanted_rows(columns, readers)).values()), ()))):
            return pa.table({})
        require_known_column(list(columns), self.schema)
        names, takes_all = self.schema.names, not (self.columns or self.declared)
        others = [name for name in columns if name not in names and takes_all]
        if others and any(name not in columns for name in names):
            raise DataError(f"It has the columns {list(columns)}, but the data set's columns are {names}. {REMEDY}")
        arrays = dict.fromkeys(names, pa.nulls(count))
        converters = self.config.converters or {}
        for place, (name, cells) in enumerate(columns.items()):
            if name in arrays or name in others:
                convert = converters.get(name) or converters.get(place)
                arrays[name] = exact(list(map(convert, cells))) if convert else self._read(readers[name], name, cells)
        fields = [untyped(name, array.type, optional=name in others) for name, array in arrays.items()]
        table = pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields))
        return self.typed(table)

    def _read(self, reader: Cells, name: str, cells: list[str]) -> pa.Array:
        kind = self.schema.field(name).type if name in self.schema.names else pa.string()
        if not self.declared and kind in (pa.string(), pa.bool_(), pa.int64(), pa.float64()):
            return reader.read(cells, kind)
        has_word_label = not reader.missing.isdisjoint(getattr(self.features[name], "names", ()))
        if has_word_label or pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_decimal(kind):
            return reader.read(cells, pa.string())
        # Where numbers are declared, "007" is one and "NA" is none. The cast does the rest.
        return reader.read(["" if cell in reader.missing else cell for cell in cells], reader.type_of(set(cells)))

    def _wanted_rows(self, columns: _CellsByName, readers: dict[str, Cells]) -> _CellsByName:
        """Without a spreadsheet's blank rows. Format 1 also took a row of words such as NA for blank."""
        empty: set[int] = set()
        if len(columns) > 1 and self.config.usecols is None:
            (name, cells), *rest = columns.items()
            empty = {row for row, cell in enumerate(cells) if cell in readers[name].missing}
            for name, cells in rest:
                empty = {row for row in empty if cells[row] in readers[name].missing}
        if not (empty or self.format_1 is Format1.LOST_ROWS):
            return columns
        dropped = {row for row in empty if any(cells[row] for cells in columns.values())}
        if self.format_1 is Format1.LOST_ROWS:
            return {name: [cells[row] for row in sorted(dropped)] for name, cells in columns.items()}
        unwanted = empty - dropped if self.format_1 is None else empty
        return {
            name: [cell for row, cell in enumerate(cells) if row not in unwanted] for name, cells in columns.items()
        }


class _Lines(io.TextIOBase):
    """Chunks of lines as a file. It ends at an error and keeps that, so that the lines before it can be parsed.

    It avoids two faults of pandas, which loses a line's indent where a read ends, and a cell after a blank CR line.
    """

    def __init__(self, chunks: Iterator[bytes], *, is_terminator_given: bool) -> None:
        start = next(chunks, b"")
        self._has_cr_ends = not is_terminator_given and bool(re.match(rb"[^\r\n]*\r(?!\n)", start))
        self.start = self._with_lf(start)
        self.error: Exception | None = None
        self._chunks, self._chunk = chunks, io.BytesIO(self.start)

    def read(self, size: int | None = -1) -> str:
        """Whole lines, few enough that pandas does not cut them again."""
        return self._next(lambda chunk: chunk.read(max(size or 0, 0) // 2) + chunk.readline())

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._next(io.BytesIO.readline)

    def _next(self, read: Callable[[io.BytesIO], bytes]) -> str:
        try:
            while not (found := read(self._chunk)) and (chunk := next(self._chunks, None)) is not None:
                self._chunk = io.BytesIO(self._with_lf(chunk))
        except Exception as error:
            self.error, found = error, b""
        return found.decode()

    def _with_lf(self, chunk: bytes) -> bytes:
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if self._has_cr_ends else chunk
