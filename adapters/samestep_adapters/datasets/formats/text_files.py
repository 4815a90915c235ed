"""Reads plain text by line, paragraph or document."""

import re
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from samestep.checks import suggest
from samestep.errors import ConfigError
from samestep.sources import Piece
from samestep_adapters.datasets.formats.files import CHUNK_BYTES
from samestep_adapters.datasets.formats.line_files import LineFiles
from samestep_adapters.datasets.formats.schemas import cast
from samestep_adapters.datasets.parts.pieces import counted

_WAYS = ("line", "paragraph", "document")


class TextFiles(LineFiles):
    """Blank lines and empty files give no row. `keep_linebreaks` asks for the text as it is, blank lines included."""

    label = "text"

    def infer_schema(self) -> pa.Schema:
        if (way := self.config.sample_by) not in _WAYS:
            raise ConfigError(f"Unknown sample_by {way!r}. {suggest(str(way), _WAYS)}")
        return pa.schema({"text": pa.string()})

    def parse(self, file: IO[bytes], mark: Any, stop: int | None) -> Iterator[Piece]:
        if self.config.sample_by == "line":
            chunks = self.chunks(file, mark or 0, stop=stop)
            return (Piece(self._lines(chunk.decode()), offset) for chunk, offset in chunks)
        text = self.text(file)
        runs = _paragraphs(text) if self.config.sample_by == "paragraph" else [[text.read()]]
        return counted((self._table([row for row in rows if row.strip()]) for rows in runs), mark)

    def has_row_lines(self, start: bytes | None = None) -> bool:
        return bool(self.config.sample_by == "line")

    def count_rows(self, lines: bytes) -> int:
        return len(self._lines(lines.decode()))

    def _lines(self, text: str) -> pa.Table:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if self.config.keep_linebreaks:
            return self._table(re.findall(r"[^\n]*\n|[^\n]+", text))
        return self._table([line for line in text.split("\n") if line and not line.isspace()])

    def _table(self, rows: list[str]) -> pa.Table:
        table = pa.table([pa.array(rows, pa.string())], names=self.schema.names[:1])
        return cast(table, self.schema)


def _paragraphs(text: IO[str]) -> Iterator[list[str]]:
    rest = ""
    while more := text.read(max(CHUNK_BYTES, len(rest))):
        *whole, rest = (rest + more).split("\n\n")
        yield [paragraph.lstrip("\n") for paragraph in whole]
    yield [rest.lstrip("\n")]
