"""Reads JSON Lines, and files that hold one JSON array."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Any

import pyarrow as pa
import pyarrow.json
from datasets.utils.json import (
    find_mixed_struct_types_field_paths,
    get_json_field_paths_from_feature,
    json_encode_field,
)

from samestep.errors import DataError
from samestep.sources import Piece
from samestep_adapters.datasets.files import CHUNK_BYTES, LineFiles
from samestep_adapters.datasets.schemas import REMEDY, conform, has_unknown_type, merged

# Python and pandas write NaN for a missing value, although JSON has no such word.
_DECODER = json.JSONDecoder(parse_constant={"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}.get)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


class JsonFiles(LineFiles):
    """Lines are parsed straight into the stream's types, so that a value of another type is an error, not a cast."""

    label = "json"

    @staticmethod
    def can_read(builder: Any) -> bool:
        """False for agent traces, which `datasets` converts as it reads."""
        return builder.config.features is not None or not {"harness", "trace"} <= set(builder.info.features or ())

    def infer_schema(self) -> pa.Schema:
        read_whole = False

        def infer(file: IO[bytes], budget: int) -> pa.Schema | None:
            nonlocal read_whole
            if read_whole:  # A long array has to be read whole, so one of them is enough.
                return None
            lines, length = next(self._lines(file, 0, budget), (b"{}", 0))
            read_whole = length > min(64 * budget, 2 * self.config.chunksize)
            with contextlib.suppress(pa.ArrowInvalid):
                schema = _parse(lines).schema
                if not any(
                    "struct<" in str(each.type) for each in schema if each.name in (self.columns or schema.names)
                ):
                    return schema
            return self._schema_by_column(_rows(lines))

        # Of the first file, as much as `datasets` looks at.
        schemas = list(self.sample(infer, self.config.chunksize))
        found = {(field.name, str(field.type)) for schema in schemas for field in schema}

        def widest(field: pa.Field) -> pa.DataType:
            if (field.name, str(pa.json_())) in found or has_unknown_type(field.type):
                return pa.json_()
            # Arrow takes a file's strings for times if they all look like one.
            return pa.string() if pa.types.is_timestamp(field.type) and (field.name, "string") in found else field.type

        return pa.schema({field.name: widest(field) for field in merged(schemas)})

    def parse(self, file: IO[bytes], mark: Any) -> Iterator[Piece]:
        for lines, offset in self._lines(file, mark or 0, CHUNK_BYTES):
            try:
                yield Piece(self._table(lines), offset)
            except (pa.ArrowInvalid, json.JSONDecodeError) as error:
                raise self._explain(error, lines, offset) from None

    def _lines(self, file: IO[bytes], offset: int, size: int) -> Iterator[tuple[bytes, int]]:
        chunks = ((chunk, after) for chunk, after in self.chunks(file, offset, size) if chunk.strip())
        for chunk, after in chunks:
            if not offset and (self.config.field is not None or re.match(rb"\s*(\[|\{\s*\n)", chunk)):
                rest = list(chunks)
                chunk, after = b"".join([chunk, *(more for more, _ in rest)]), rest[-1][1] if rest else after
                chunk = self._document_as_lines(chunk)
            if chunk:
                yield chunk, (offset := after)

    def _document_as_lines(self, document: bytes) -> bytes:
        if self.config.field is None and document.lstrip().startswith(b"{"):
            return document  # Objects that span lines, which Arrow reads if it gets them whole.
        rows = json.loads(document.decode())
        if self.config.field is not None:
            if not isinstance(rows, dict) or self.config.field not in rows:
                raise DataError(f"It has no field {self.config.field!r}.")
            rows = rows[self.config.field]
        if isinstance(rows, dict):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        name = next(iter(self.config.features or ["text"]))
        return _as_lines(row if isinstance(row, dict) else {name: row} for row in rows)

    def _schema_by_column(self, rows: list[dict[str, Any]]) -> pa.Schema:
        """As in `datasets`, a column whose types or inner keys vary within a file holds any JSON."""
        types = dict.fromkeys((name for row in rows for name in row), pa.json_())
        for name in self.columns or list(types):
            column = [{name: row[name]} for row in rows if name in row]
            if column and not find_mixed_struct_types_field_paths(column):
                with contextlib.suppress(pa.ArrowInvalid):
                    types[name] = _parse(_as_lines(column, "replace")).schema.types[0]
        return pa.schema(types)

    @cached_property
    def _options(self) -> Any:
        others = "ignore" if self.columns or self.declared else "error"
        schema = pa.schema({field.name: _as_parsed(field.type) for field in self.schema})
        return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)

    @cached_property
    def _json_paths(self) -> list[list[Any]]:
        paths: list[list[Any]] = get_json_field_paths_from_feature(self.features)
        return paths

    def _rewritten(self, lines: bytes) -> bytes:
        """Lines without what Arrow refuses in columns that are left out, and with the values of `Json` as text."""
        rows = _rows(lines)
        if self.columns or self.declared:
            names = self.schema.names
            rows = [{name: row.get(name) for name in names} if isinstance(row, dict) else row for row in rows]
        # Only where the user has declared a column as JSON is a string such as "7" taken for the JSON that it spells.
        encode = json_encode_field if self.declared else _encoded
        rows = [functools.reduce(encode, self._json_paths, row) for row in rows]
        return _as_lines(rows, self.config.encoding_errors or "strict")

    def _table(self, lines: bytes) -> pa.Table:
        if not self._json_paths:
            with contextlib.suppress(pa.ArrowInvalid):
                return self._typed(lines)
        return self._typed(self._rewritten(lines))

    def _typed(self, lines: bytes) -> pa.Table:
        try:
            table = _parse(lines, self._options)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if self.schema and not self.declared:
                raise
            table = _parse(lines)  # A declared type may ask for a cast, such as from a label to its number.
        return conform(table, self.schema, declared=True)

    def _explain(self, error: Exception, lines: bytes, offset: int) -> DataError:
        """Arrow counts rows from the start of a chunk, so find the line and show it."""
        lines.decode()
        for line in filter(bytes.strip, lines.splitlines()):
            try:
                is_object = isinstance(json.loads(line), dict)
                if self.schema or not is_object:
                    self._table(line)
            except (json.JSONDecodeError, pa.ArrowInvalid) as found:
                where = f"The line {line.decode()[:80]!r}, before byte {offset},"
                if isinstance(found, json.JSONDecodeError) or not is_object:
                    return DataError(f"{where} is not one JSON object ({found}). Repair or remove that line.")
                cause = re.sub(r"JSON parse error: | in row \d+", "", str(found))
                types = ", ".join(f"{field.name}: {field.type}" for field in self.schema)
                return DataError(f"{where} does not fit the data set's columns ({types}): {cause}. {REMEDY}")
        return DataError(f"{error}. {REMEDY}")


def _parse(lines: bytes, options: Any = None) -> pa.Table:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(lines), reading, options)
    table.validate(full=True)  # The parser lets invalid UTF-8 through.
    return table


def _rows(lines: bytes) -> list[Any]:
    return [_DECODER.decode(line.decode()) for line in lines.splitlines() if line.strip()]


def _as_lines(rows: Iterable[Any], errors: str = "backslashreplace") -> bytes:
    """`errors` decides on half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return "\n".join(map(_ENCODER.encode, rows)).encode(errors=errors)


def _encoded(value: Any, path: list[Any]) -> Any:
    """`value` with what lies at `path` as JSON text. A step of the path is a key, or 0 for all items of a list."""
    if value is None or not path:
        return None if value is None else _ENCODER.encode(value)
    if isinstance(value, list) and path[0] == 0:
        return [_encoded(item, path[1:]) for item in value]
    if isinstance(value, dict) and path[0] in value:
        return {**value, path[0]: _encoded(value[path[0]], path[1:])}
    return value


def _as_parsed(kind: pa.DataType) -> pa.DataType:
    """The type that Arrow's parser can fill for a feature's type."""
    if isinstance(kind, pa.BaseExtensionType):
        return _as_parsed(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _as_parsed(field.type) for field in kind})
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_as_parsed(kind.value_type))
    return kind
