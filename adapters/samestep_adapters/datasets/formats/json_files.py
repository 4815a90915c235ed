"""Reads JSON Lines, and files that hold one JSON array. Every value is the one that Python's `json` gives."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import IO, Any, NamedTuple

import msgspec
import pyarrow as pa

from samestep.errors import Damaged, DataError
from samestep.rows.columns import untyped
from samestep.rows.objects import ABSENT, exact, objects
from samestep.rows.tables import concat
from samestep.sources import Piece
from samestep_adapters.datasets.formats.files import CHUNK_BYTES, LineFiles
from samestep_adapters.datasets.formats.schemas import cast

_FAST, _PYTHON = msgspec.json.Decoder(), json.JSONDecoder()
_ARRAY, _OBJECTS_OVER_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\["), re.compile(rb"\s*\{\s*\n")
_NEXT_LINE, _NEXT_ITEM = re.compile(r"\s*"), re.compile(r"\s*[\[,]\s*")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_BYTES_TO_COMPARE = 16 << 20


class _Stop(NamedTuple):
    cause: Exception
    bytes_left: int


class JsonFiles(LineFiles):
    """Only the names of the columns are known in advance. A row that has other keys keeps them."""

    label = "json"

    def infer_schema(self) -> pa.Schema:
        read_whole = False

        def names_at_start(file: IO[bytes], budget: int) -> Iterator[str]:
            nonlocal read_whole
            if not read_whole:  # A long array has to be read whole, so one of them is enough.
                rows, length = next(self._runs(file, 0, budget), ([], 0))
                read_whole = length > min(64 * budget, 2 * self.config.chunksize)
                yield from dict.fromkeys(chain.from_iterable(rows))

        # Of the first file, as much as `datasets` looks at.
        names = self.sample(names_at_start, self.config.chunksize)
        return pa.schema({_column_name(name): pa.null() for name in names})

    def parse(self, file: IO[bytes], mark: Any) -> Iterator[Piece]:
        return (Piece(self._table(rows), offset) for rows, offset in self._runs(file, mark or 0, CHUNK_BYTES))

    @cached_property
    def values_changed_since_format_1(self) -> bool:  # type: ignore[override]
        """Format 1 cast each column to one type. Only reading all rows shows that this changed none of them."""
        if self.declared:
            return False
        if not self.storage.is_local(0) or sum(filter(None, self.storage.sizes)) > _MOST_BYTES_TO_COMPARE:
            return True
        with suppress(DataError):
            table: Any = concat([rows for unit in range(self.units) for rows, _ in self.read(unit, None, 4096, 0)])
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
        is_even = sum(map(len, rows)) == len(names) * len(rows) and not any(column.null_count for column in columns)
        if not (self.columns or self.declared or is_even):
            for name in sorted(set().union(*rows).difference(names)):
                columns.append(objects([row.get(name, ABSENT) for row in rows]))
                fields.append(untyped(_column_name(name), columns[-1].type, optional=True))
        table = pa.Table.from_arrays(columns, schema=pa.schema(fields))
        return cast(table, self.schema) if self.declared else table

    def _runs(self, file: IO[bytes], offset: int, size: int) -> Iterator[tuple[list[Any], int]]:
        """Rows, and the offset after them. The rows before a damaged one come before the error."""
        chunks = ((chunk, after) for chunk, after in self.chunks(file, offset, size) if chunk and not chunk.isspace())
        for chunk, after in chunks:
            is_document = not offset and self.is_one_document(chunk)
            if is_document or (not offset and _OBJECTS_OVER_LINES.match(chunk)):
                rest = list(chunks)
                chunk, after = b"".join([chunk, *(more for more, _ in rest)]), rest[-1][1] if rest else after
            rows: list[Any] = []
            if error := self._parse_into(rows, chunk, is_document):
                # The mark stays before the damage, so that a resume meets it too.
                after -= error.bytes_left
            if is_document:
                rows = self._rows_of_document(rows if error else rows[0], whole=not error)
            if rows:
                yield rows, (offset := after)
            if error:
                raise error.cause

    def _parse_into(self, values: list[Any], chunk: bytes, is_document: bool) -> _Stop | None:
        """Add the objects of some lines, or a whole document as one value. If that fails, add the rows before."""
        with suppress(msgspec.MsgspecError, UnicodeError):
            found = [_FAST.decode(chunk)] if is_document else _FAST.decode_lines(chunk)
            if is_document or set(map(type, found)) <= {dict}:
                values += found
                return None
        # msgspec refuses some of what Python takes, such as NaN and half a surrogate pair.
        if is_document:
            with suppress(json.JSONDecodeError):
                values.append(self._repaired(json.loads(chunk.decode())))
                return None
        text, end, gap = chunk.decode(errors="surrogateescape"), 0, _NEXT_ITEM if is_document else _NEXT_LINE
        while (start := match.end() if (match := gap.match(text, end)) else end) < len(text) or is_document:
            try:
                value, end = _PYTHON.raw_decode(text, start)
                if not (match and (is_document or isinstance(value, dict))):
                    raise json.JSONDecodeError("Expecting an object" if match else "Expecting a comma", text, start)
                text[start:end].encode(errors="surrogateescape").decode()
            except (json.JSONDecodeError, UnicodeError) as error:
                # The rest of an array might parse as lines, but its last character cannot.
                rest = text[len(text.rstrip()) - 1 if is_document else start :].encode(errors="surrogateescape")
                if isinstance(error, UnicodeError):
                    return _Stop(error, len(rest))
                line = text[start : start + 80].partition("\n")[0].rstrip()
                place = f"The {'item' if is_document else 'line'} {line!r}"
                return _Stop(Damaged(f"{place} is not one JSON object ({error.msg}). Repair or remove it."), len(rest))
            values.append(self._repaired(value))
        return None

    def _repaired(self, value: Any) -> Any:
        """`encoding_errors` also decides on half a surrogate pair, which JSON can spell and UTF-8 cannot."""
        if (errors := self.config.encoding_errors) in (None, "strict"):
            return value
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors=errors))

    def _rows_of_document(self, rows: Any, whole: bool) -> list[Any]:
        if whole and self.config.field is not None:
            if not isinstance(rows, dict) or not isinstance(rows.get(self.config.field), dict | list):
                raise DataError(f"It has no field {self.config.field!r} that holds rows.")
            rows = rows[self.config.field]
        if isinstance(rows, dict):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        name = next(iter(self.config.features or ["text"]))
        return [row if isinstance(row, dict) else {name: row} for row in rows]


def _column_name(key: str) -> str:
    """Arrow's names are UTF-8, which has no half surrogate pairs."""
    return key.encode(errors="backslashreplace").decode()


def _needs_no_cast(column: pa.ChunkedArray, guessed: pa.DataType | None) -> bool:
    """Whether a column holds only integers, booleans or text that is no date, and nothing else was guessed for it."""
    if guessed not in (pa.null(), column.type):
        return False
    values = column.combine_chunks()
    while pa.types.is_list(values.type):
        values = values.flatten()
    if values.type == pa.string():
        return not any(map(_DATE.match, values.drop_null().to_pylist()))
    return values.type in (pa.int64(), pa.bool_())
