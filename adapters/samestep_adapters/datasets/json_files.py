"""Reads JSON Lines, and files that hold one JSON array."""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

import pyarrow as pa
import pyarrow.json
from datasets.utils.json import get_json_field_paths_from_feature, json_encode_fields_in_json_lines

from samestep.errors import DataError
from samestep.sources import Piece
from samestep_adapters.datasets.files import CHUNK_BYTES, LineFiles
from samestep_adapters.datasets.schemas import REMEDY, conform, merged


class JsonFiles(LineFiles):
    """Lines are parsed straight into the stream's types, so that a value of another type is an error, not a cast."""

    label = "json"

    @staticmethod
    def can_read(builder: Any) -> bool:
        """False for agent traces, which `datasets` converts as it reads."""
        return builder.config.features is not None or not {"harness", "trace"} <= set(builder.info.features or ())

    def infer_schema(self) -> pa.Schema:
        lengths = [0]

        def infer(file: IO[bytes], budget: int) -> pa.Schema | None:
            if lengths[-1] > 64 * budget:  # An array has to be read whole, so one of them is enough.
                return None
            lines, length = next(self._lines(file, 0, budget), (b"{}", 0))
            lengths.append(length)
            return _parse(self._without_other_values(lines)).schema

        return merged(self.sample(infer))

    def parse(self, file: IO[bytes], mark: Any) -> Iterator[Piece]:
        for lines, offset in self._lines(file, mark or 0, CHUNK_BYTES):
            try:
                yield Piece(self._table(lines), offset)
            except pa.ArrowInvalid as error:
                raise self._explain(error, lines, offset) from None

    def _lines(self, file: IO[bytes], offset: int, size: int) -> Iterator[tuple[bytes, int]]:
        chunks = ((chunk, after) for chunk, after in self.chunks(file, offset, size) if chunk.strip())
        for chunk, after in chunks:
            if not offset and (self.config.field is not None or re.match(rb"\s*(\[|\{\s*\n)", chunk)):
                rest = list(chunks)
                chunk, after = b"".join([chunk, *(more for more, _ in rest)]), rest[-1][1] if rest else after
                chunk = self._as_lines(chunk)
            if chunk:
                yield chunk, (offset := after)

    def _as_lines(self, document: bytes) -> bytes:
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
        return "\n".join(json.dumps(row if isinstance(row, dict) else {name: row}) for row in rows).encode()

    def _without_other_values(self, lines: bytes) -> bytes:
        if not self.columns:
            return lines
        with contextlib.suppress(ValueError, AttributeError):
            rows = [json.loads(line) for line in lines.splitlines() if line.strip()]
            return "\n".join(
                json.dumps({name: value if name in self.columns else None for name, value in row.items()})
                for row in rows
            ).encode()
        return lines

    @cached_property
    def _options(self) -> Any:
        others = "ignore" if self.columns or self.declared else "error"
        schema = pa.schema({field.name: _as_parsed(field.type) for field in self.schema})
        return pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)

    def _table(self, lines: bytes) -> pa.Table:
        if paths := get_json_field_paths_from_feature(self.features):
            lines = json_encode_fields_in_json_lines(b"\n".join(filter(bytes.strip, lines.splitlines())), paths)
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
                _parse(line, self._options)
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


def _as_parsed(kind: pa.DataType) -> pa.DataType:
    """The type that Arrow's parser can fill for a feature's type."""
    if isinstance(kind, pa.BaseExtensionType):
        return _as_parsed(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _as_parsed(field.type) for field in kind})
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_as_parsed(kind.value_type))
    return kind
