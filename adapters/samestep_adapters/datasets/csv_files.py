"""Reads CSV files with pandas and the builder's options, as `datasets` does, but with one type for each column."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from samestep.errors import DataError
from samestep.sources import Piece
from samestep_adapters.datasets.files import LineFiles
from samestep_adapters.datasets.parts import counted
from samestep_adapters.datasets.schemas import merged

_CHUNK_ROWS = 2048
_NUMBERS = (pa.int64(), pa.float64())


class CsvFiles(LineFiles):
    """A column that holds text in any sampled file is text in all, so that "007" stays as it is."""

    label = "csv"

    def infer_schema(self) -> pa.Schema:
        schemas = list(self.sample(self._schema_of_head))
        if not schemas:
            return pa.schema([])
        texts = [pa.schema([field]) for schema in schemas for field in schema if _is_text(field.type)]
        fields = map(merged([*texts, *schemas]).field, schemas[0].names)
        return pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in fields)

    def _schema_of_head(self, file: IO[bytes], budget: int) -> pa.Schema | None:
        text = self.text(file, newline="")
        head = text.read(budget) + text.readline()
        while head.count(self.config.quotechar) % 2 and len(head) < 64 * budget and (line := text.readline()):
            head += line
        return next((table.schema for table in self._tables(io.StringIO(head), {}, budget) if len(table)), None)

    def parse(self, file: IO[bytes], mark: Any) -> Iterator[Piece]:
        texts = {field.name: "string" for field in self.schema if _is_text(field.type)}
        return counted(map(self._conform, self._tables(self.text(file, newline=""), texts, _CHUNK_ROWS)), mark)

    def _tables(self, text: IO[str], types: dict[str, str], rows: int) -> Iterator[pa.Table]:
        options = self.config.pd_read_csv_kwargs | {"chunksize": rows, "encoding": None, "memory_map": False}
        if options.get("engine") in (None, "c") and options["sep"] and len(options["sep"]) == 1:
            options["low_memory"] = False
        with (
            contextlib.suppress(pd.errors.EmptyDataError),
            pd.read_csv(text, dtype=types, dtype_backend="numpy_nullable", **options) as frames,
        ):
            for frame in map(self._checked, frames):
                if any(frame.index.names):  # A named `index_col` is data.
                    frame = frame.reset_index()
                table = pa.table({str(name): _plain(pa.array(values.array)) for name, values in frame.items()})
                if table.num_columns > 1 and self.config.usecols is None and all(c.null_count for c in table.columns):
                    # A spreadsheet's blank line.
                    table = table.filter(functools.reduce(pc.or_, map(pc.is_valid, table.columns)))
                yield table

    def _checked(self, frame: Any) -> Any:
        """A frame whose header is the real one, without the empty column that a separator at each line's end gives."""
        names = [str(name) for name in frame.columns]
        if len(names) == 1 and (others := [sep for sep in ";\t|," if sep in names[0] and sep != self.config.sep]):
            raise DataError(
                f"Its header {names[0][:80]!r} is one column. Pass sep={others[0]!r} if that separates them."
            )
        if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
            raise DataError(f"Its header {names} has a space after each separator. Pass skipinitialspace=True.")
        unnamed = [name for place, name in enumerate(names) if place and name == f"Unnamed: {place}"]
        has_index = self.config.index_col is None and len(frame) and not isinstance(frame.index, pd.RangeIndex)
        if has_index or any(frame[name].notna().any() for name in unnamed):
            raise DataError(
                f"Its rows have fields that its first line does not name: {names}. If the header comes later, pass "
                "`skiprows`; otherwise check `sep` and the quotes, or pass `column_names`."
            )
        return frame.drop(columns=unnamed) if unnamed else frame

    def _conform(self, table: pa.Table) -> pa.Table:
        if not len(table):
            return table
        # CSV has no types: "2" and "2.0" fit any column of numbers. What would lose digits is left for `conform`.
        numbers = {field.name: field for field in self.schema if field.type in _NUMBERS}
        fields = [numbers.get(field.name, field) if field.type in _NUMBERS else field for field in table.schema]
        with contextlib.suppress(pa.ArrowInvalid):
            table = table.cast(pa.schema(fields))
        return self.conformed(table)


def _plain(column: pa.Array) -> Any:
    """pandas gives an empty column a type of numbers, and text one of two types."""
    if column.null_count == len(column):
        return pa.nulls(len(column))
    return column.cast(pa.string()) if _is_text(column.type) else column


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
