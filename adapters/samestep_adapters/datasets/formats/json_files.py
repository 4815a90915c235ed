"""Reads JSON Lines, and files that hold one JSON array. Every value is the one that Python's `json` gives."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.json
from datasets.utils.json import find_mixed_struct_types_field_paths

from samestep.errors import Damaged, DataError
from samestep.rows.columns import untyped
from samestep.rows.objects import ABSENT, exact, objects
from samestep.rows.tables import concat
from samestep.sources import Piece, Visit
from samestep_adapters.datasets.formats.files import CHUNK_BYTES
from samestep_adapters.datasets.formats.line_files import LineFiles
from samestep_adapters.datasets.formats.schemas import merged
from samestep_adapters.datasets.parts.salvage import CutShort, salvaged

_FAST, _PYTHON = msgspec.json.Decoder(dict), json.JSONDecoder()
_ARRAY, _OBJECTS_OVER_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\["), re.compile(rb"\s*\{\s*\n")
_NEXT_LINE, _NEXT_ITEM = re.compile(r"\s*"), re.compile(r"\s*[\[,]\s*")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_BYTES_TO_COMPARE = 16 << 20


class JsonFiles(LineFiles):
    """Only the names of the columns are known in advance. A row that has other keys keeps them."""

    label = "json"

    def infer_schema(self) -> pa.Schema:
        if self.has_format_1_values:
            return merged(pa.schema([field]) for rows in self._samples() for field in _format_1_fields(rows))
        names = (name for rows in self._samples() for name in dict.fromkeys(chain.from_iterable(rows)))
        return pa.schema({_column_name(name): pa.null() for name in names})

    def _samples(self) -> Iterator[Any]:
        budgets = self.budgets(less_if_remote=True)
        if budgets and self.storage.is_local(first := min(budgets)):
            budgets[first] = max(budgets[first], self.config.chunksize)  # As much as `datasets` looks at.
        for budget, (rows, end, _) in self.sample(self._first_run, budgets):
            yield rows
            if isinstance(end, int) and end > min(64 * budget, 2 * self.config.chunksize):
                return  # A long array has to be read whole, so one of them is enough.

    def _first_run(self, file: IO[bytes], budget: int) -> Iterator[tuple[int, Piece]]:
        yield budget, next(salvaged(partial(self._runs, file, budget, None), None), Piece([]))

    def parse(self, file: IO[bytes], mark: Any, stop: int | None) -> Iterator[Piece]:
        runs = salvaged(partial(self._runs, file, CHUNK_BYTES, stop), mark)
        return (Piece(self._table(rows), after) for rows, after, _ in runs if rows)

    def has_row_lines(self, start: bytes | None = None) -> bool:
        """The first few lines tell. The last of them may be cut off."""
        if self.config.field is not None or start is None:
            return self.config.field is None
        *whole, last = (line.strip() for line in start.removeprefix(codecs.BOM_UTF8).split(b"\n"))
        return all(line[:1] + line[-1:] in (b"", b"{}") for line in whole) and last[:1] in (b"", b"{")

    @cached_property
    def values_changed_since_format_1(self) -> bool:  # type: ignore[override]
        """Format 1 cast each column to one type. Small local files are read to see whether that changed a value."""
        if self.declared:  # Only NaN differs, which it took for a missing value.
            return bool(re.search("float|double", str(self.schema.types)))
        if not self.storage.is_local(0) or self.storage.total_bytes > _MOST_BYTES_TO_COMPARE:
            return True
        with suppress(DataError):
            table: Any = concat(
                [each.rows for unit in range(self.units) for each in self.read(Visit(unit), None, 4096, 0)]
            )
            return not len(table) or not all(
                map(_needs_no_cast, table.columns, self.schema.types + [None] * table.num_columns)
            )
        return True

    def is_one_document(self, start: bytes) -> bool:
        return self.config.field is not None or bool(_ARRAY.match(start))

    def _table(self, rows: list[dict[str, Any]]) -> pa.Table:
        names = self.schema.names
        columns = [exact([row.get(name) for row in rows]) for name in names]
        fields = [untyped(name, column.type) for name, column in zip(names, columns, strict=True)]
        if not (self.columns or self.declared):
            for name in sorted(set().union(*rows).difference(names)):
                columns.append(objects([row.get(name, ABSENT) for row in rows]))
                fields.append(untyped(_column_name(name), columns[-1].type, optional=True))
        return self.typed(pa.Table.from_arrays(columns, schema=pa.schema(fields)))

    def _runs(self, file: IO[bytes], size: int, stop: int | None, offset: int | None) -> Iterator[Piece]:
        """The rows of about `size` bytes at a time, as Python values. The mark is the offset after them."""
        chunks = (each for each in self.chunks(file, offset or 0, size, stop) if each[0] and not each[0].isspace())
        for chunk, after in chunks:
            is_document = not offset and self.is_one_document(chunk)
            if is_document or (not offset and _OBJECTS_OVER_LINES.match(chunk)):
                parts, ends = zip((chunk, after), *chunks, strict=True)
                chunk, after = b"".join(parts), ends[-1]
            yield Piece(self._document(chunk) if is_document else self._lines(chunk), offset := after)

    def _lines(self, chunk: bytes) -> list[Any]:
        with suppress(msgspec.MsgspecError, UnicodeError):
            return _FAST.decode_lines(chunk)
        return self._one_by_one(chunk, is_array=False)

    def _document(self, chunk: bytes) -> list[Any]:
        try:
            rows = self._repaired(json.loads(chunk.decode()))
        except json.JSONDecodeError:
            rows = self._one_by_one(chunk, is_array=True)
        if (field := self.config.field) is not None:
            if not isinstance(rows, dict) or not isinstance(rows.get(field), dict | list):
                raise DataError(f"It has no field {field!r} that holds rows.")
            rows = rows[field]
        if isinstance(rows, dict):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        return self._as_dicts(rows)

    def _one_by_one(self, chunk: bytes, *, is_array: bool) -> list[Any]:
        """With Python's parser, which takes what msgspec refuses, such as NaN, and stops exactly at any damage."""
        text, end = chunk.decode(), 0
        rows: list[Any] = []
        gap = _NEXT_ITEM if is_array else _NEXT_LINE
        while (start := match.end() if (match := gap.match(text, end)) else end) < len(text) or is_array:
            try:
                value, end = _PYTHON.raw_decode(text, start)
                if not (match and (is_array or isinstance(value, dict))):
                    raise json.JSONDecodeError("Expecting an object" if match else "Expecting a comma", text, start)
            except json.JSONDecodeError as error:
                line = text[start : start + 80].partition("\n")[0].rstrip()
                place = f"The {'item' if is_array else 'line'} {line!r}"
                damage = Damaged(f"{place} is not one JSON object ({error.msg}). Repair or remove it.")
                raise CutShort(self._as_dicts(rows), damage) from None
            rows.append(self._repaired(value))
        return rows

    def _as_dicts(self, rows: list[Any]) -> list[dict[str, Any]]:
        name = next(iter(self.config.features or ["text"]))
        return [row if isinstance(row, dict) else {name: row} for row in rows]

    def _repaired(self, value: Any) -> Any:
        """`encoding_errors` also decides on half a surrogate pair, which JSON can spell and UTF-8 cannot."""
        if self.has_format_1_values:  # It took NaN for a missing value.
            value = json.loads(json.dumps(value), parse_constant=lambda word: None if word == "NaN" else float(word))
        if (errors := self.config.encoding_errors) in (None, "strict"):
            return value
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors=errors))


def _column_name(key: str) -> str:
    """Arrow's names are UTF-8, which has no half surrogate pairs."""
    return key.encode(errors="backslashreplace").decode()


def _format_1_fields(rows: list[dict[str, Any]]) -> Iterator[pa.Field]:
    """The types that Arrow's parser finds. A column of uneven values kept them, and gets the type null here."""
    for name in dict.fromkeys(chain.from_iterable(rows)):
        column, kind = [{"value": row[name]} for row in rows if name in row], pa.null()
        if column and not find_mixed_struct_types_field_paths(column):
            lines = "\n".join(map(json.dumps, column)).encode()
            with suppress(pa.ArrowInvalid):
                options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
                kind = pyarrow.json.read_json(pa.BufferReader(lines), options).schema.types[0]
        yield pa.field(_column_name(name), kind)


def _needs_no_cast(column: pa.ChunkedArray, guessed: pa.DataType | None) -> bool:
    """Whether a column holds only integers, booleans or text that is no date, and nothing else was guessed for it."""
    if guessed not in (pa.null(), column.type) or column.null_count:
        return False
    values = column.combine_chunks()
    while pa.types.is_list(values.type):
        values = values.flatten()
    if values.type == pa.string():
        return not any(map(_DATE.match, values.drop_null().to_pylist()))
    return values.type in (pa.int64(), pa.bool_())
