"""Reads CSV files with pandas and the builder's options, as `datasets` does, but with one type for each column."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from samestep.errors import DataError
from samestep.sources import Piece
from samestep_adapters.datasets.files import LineFiles
from samestep_adapters.datasets.parts import counted
from samestep_adapters.datasets.schemas import conform, merged, refuse_other_columns

_CHUNK_ROWS = 2048


class CsvFiles(LineFiles):
    """A column that holds text in any sampled file is text in all, so that "007" stays as it is."""

    label = "csv"

    def infer_schema(self) -> pa.Schema:
        schemas = list(self.sample(self._schema_of_head))
        if not schemas:
            return pa.schema([])
        texts = [pa.schema([field]) for schema in schemas for field in schema if _is_text(field.type)]
        fields = map(merged([*texts, *schemas]).field, schemas[0].names)
        return pa.schema(f.with_type(pa.string()) if _is_text(f.type) or f.type == pa.null() else f for f in fields)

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
        options = {**self.config.pd_read_csv_kwargs, "chunksize": rows, "encoding": None, "memory_map": False}
        if options.get("engine") in (None, "c") and options["sep"] and len(options["sep"]) == 1:
            options["low_memory"] = False
        with (
            contextlib.suppress(pd.errors.EmptyDataError),
            pd.read_csv(text, dtype=types, dtype_backend="numpy_nullable", **options) as frames,
        ):
            for frame in frames:
                self._check_header(frame)
                if len(frame.columns) > 1 and self.config.usecols is None:
                    frame = frame.dropna(how="all")  # A spreadsheet's blank line.
                table = pa.Table.from_pandas(frame, preserve_index=self.config.index_col is not None)
                columns = [pa.nulls(len(table)) if c.null_count == len(table) else c for c in table.columns]
                yield pa.table(columns, names=table.column_names)

    def _check_header(self, frame: Any) -> None:
        names = [str(name) for name in frame.columns]
        if len(names) == 1 and (others := [sep for sep in ";\t|," if sep in names[0] and sep != self.config.sep]):
            raise DataError(
                f"Its header {names[0][:80]!r} is one column. Pass sep={others[0]!r} if that separates them."
            )
        is_title = len(names) > 1 and all(name.startswith("Unnamed: ") for name in names[1:])
        if is_title or (self.config.index_col is None and len(frame) and not isinstance(frame.index, pd.RangeIndex)):
            raise DataError(
                f"Its rows have more fields than its first line, {names}, names. If the header comes later, pass "
                "`skiprows`; otherwise check `sep` and the quotes."
            )

    def _conform(self, table: pa.Table) -> pa.Table:
        if not len(table):
            return table
        if not (self.columns or self.declared):
            refuse_other_columns(table.column_names, self.schema)
        # CSV has no types: "2" in a column of decimals is one of them.
        floats = {field.name for field in self.schema if pa.types.is_floating(field.type)}
        fields = [f.with_type(pa.float64()) if f.name in floats and f.type == pa.int64() else f for f in table.schema]
        return conform(table.cast(pa.schema(fields)), self.schema, declared=self.declared)


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
