"""What the readers of Parquet, JSON, CSV and text files share."""

import codecs
import contextlib
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import pyarrow as pa
from datasets import Features

from samestep.checks import suggest
from samestep.errors import ConfigError, Damaged, DataError
from samestep.runtime.progress import catching_up
from samestep.sources import Piece
from samestep_adapters.datasets.formats.schemas import cast, cast_where_possible, conform, features_of
from samestep_adapters.datasets.parts import Format1, Part
from samestep_adapters.datasets.parts.pieces import counted, cut
from samestep_adapters.datasets.storage import Storage

CHUNK_BYTES = 256 << 10
_SAMPLED_FILES = 16
SAMPLE_BYTES = 2 << 20
_LONGEST_LINE_BYTES = 512 << 20
T = TypeVar("T")


class Files(Part):
    """Files of one format. Their tables have the declared columns, or else at least those found in a sample."""

    storage: Storage

    def __init__(
        self, storage: Storage, builder: Any, features: Any, columns: list[str] | None, format_1: Format1 | None = None
    ) -> None:
        self.storage, self.config, self.columns = storage, builder.config, columns
        self.format_1, self.given_options = format_1, set(builder.config_kwargs)
        self.has_format_1_values = format_1 is Format1.ROWS_AND_VALUES
        self.units = len(storage.sizes)
        # Each rank's disk may hold other rows under the same names and sizes, so the ranks compare their first rows.
        self.may_split_by_rank = storage.is_local(0)
        self.declared = builder.config.features is not None
        self.features = features or features_of(self.infer_schema())
        if columns and self.features:
            if unknown := [name for name in columns if name not in self.features]:
                raise ConfigError(
                    f"There is no column {unknown[0]!r} in {storage.name(0)}. {suggest(unknown[0], self.features)}"
                )
            self.features = Features({name: self.features[name] for name in columns})
        self.schema = self.features.arrow_schema

    @abstractmethod
    def infer_schema(self) -> pa.Schema: ...

    @abstractmethod
    def pieces(self, unit: int, mark: Any, size: int) -> Iterator[Piece]:
        """A unit's rows in pieces of `size` rows as stored."""

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        with self.storage.naming_errors(self.name(unit)):
            yield from self.storage.unchanged(self.file_of(unit), self.pieces(unit, mark, size))

    def conformed(self, table: pa.Table) -> pa.Table:
        """A file's table in the stream's schema."""
        return cast(table, self.schema) if self.declared else conform(table, self.schema, keep_others=not self.columns)

    def file_of(self, unit: int) -> int:
        return unit

    def name(self, unit: int) -> str:
        return self.storage.name(unit)


class LineFiles(Files):
    """Files of text that are parsed from front to back, also inside archives."""

    @abstractmethod
    def parse(self, file: IO[bytes], mark: Any) -> Iterator[Piece]: ...

    def typed(self, table: pa.Table) -> pa.Table:
        """Parsed rows in the declared types, if there are any."""
        if self.declared:
            return cast(table, self.schema)
        return cast_where_possible(table, self.schema) if self.has_format_1_values else table

    def pieces(self, unit: int, mark: Any, size: int) -> Iterator[Piece]:
        return cut(lambda inner: self._parsed(unit, inner), mark, size)

    def _parsed(self, unit: int, mark: Any) -> Iterator[Piece]:
        try:
            if self.storage.is_archive(unit):
                members = self.storage.members(unit)
                yield from counted((rows for name in members for rows, _ in self._parse(unit, name, None)), mark)
            elif self.storage.sizes[unit] != 0:
                yield from self._parse(unit, None, mark)
        except UnicodeError as error:
            raise Damaged(self._not_text(error)) from None

    def _not_text(self, cause: object) -> str:
        return (
            f"It is not {self.config.encoding or 'utf-8'} text ({cause}). "
            'Save it as UTF-8, or pass its `encoding`, or encoding_errors="replace".'
        )

    def sample(self, infer: Callable[[IO[bytes], int], Iterator[T]], budgets: dict[int, int]) -> Iterator[T]:
        """What `infer` finds in some files, given the bytes that it may read from each."""
        for index, budget in budgets.items():
            # A damaged file fails when it is read.
            with contextlib.suppress(DataError), self.storage.naming_errors(self.name(index)):
                member = self.storage.members(index)[0] if self.storage.is_archive(index) else None
                # A little more, so that the rest of the last line needs no second request.
                with self.storage.open(index, member, budget + budget // 16) as file:
                    yield from infer(file, budget)

    def budgets(self, *, less_if_remote: bool) -> dict[int, int]:
        """A few files from all over the list, each with the bytes that a sample may read from it."""
        indices = [index for index, size in enumerate(self.storage.sizes) if size != 0]
        indices = indices[:: -(-len(indices) // _SAMPLED_FILES) or 1]
        total = SAMPLE_BYTES
        if less_if_remote and not self.storage.is_local(0):  # Every rank fetches these bytes.
            total = min(total, self.storage.total_bytes // 256)
        return {index: max(total // len(indices), 1024) for index in indices}

    def text(self, file: IO[bytes], newline: str | None = None) -> IO[str]:
        """A file as text, without its byte order mark."""
        self._refuse_wide_text(file)
        encoding = "utf-8-sig" if self._is_utf8() else self.config.encoding
        return io.TextIOWrapper(file, encoding, self.config.encoding_errors, newline)

    def chunks(self, file: IO[bytes], offset: int, size: int = CHUNK_BYTES) -> Iterator[tuple[bytes, int]]:
        """Chunks of whole lines from `offset` on, each with the offset after it. Both count the bytes of UTF-8."""
        if self._is_utf8() and self.config.encoding_errors in (None, "strict"):
            if not offset:
                self._refuse_wide_text(file)
            elif file.seekable():
                file.seek(offset)
            position = offset if file.seekable() else 0
            lines = _until_bad_byte(self._whole_lines(file, size, not position))
        else:
            text, position = self.text(file, newline=""), 0
            lines = self._whole_lines(text, size, True)
        with catching_up(offset, "B") as report:
            for chunk in lines:
                start, position = position, position + len(chunk)
                report(position)
                if position > offset:
                    is_first = not (start or offset)
                    yield chunk.removeprefix(codecs.BOM_UTF8) if is_first else chunk[max(offset - start, 0) :], position

    def is_one_document(self, start: bytes) -> bool:
        """Whether a file that starts so is parsed whole, and so may be one line of any length."""
        return False

    def _whole_lines(self, file: Any, size: int, at_start: bool) -> Iterator[bytes]:
        """`size` bytes or characters at a time, and the rest of the line. The lines before an error come before it."""
        is_text, limit = isinstance(file, io.TextIOBase), _LONGEST_LINE_BYTES
        read, as_bytes = (file.read, str.encode) if is_text else (file.read1, bytes)
        while True:
            parts: list[bytes] = []
            try:
                wanted = size
                while wanted and (part := read(wanted)):
                    parts.append(as_bytes(part))
                    wanted -= len(part)
                if not parts:
                    return
                if at_start and self.is_one_document(parts[0]):
                    limit = -1
                if len(rest := file.readline(limit)) == limit:
                    raise DataError(f"It has a line of more than {limit >> 20} MiB, which is the limit. Split it.")
            except Exception:
                yield b"".join(b"".join(parts).rpartition(b"\n")[:2])
                raise
            at_start = False
            yield b"".join([*parts, as_bytes(rest)])

    def _refuse_wide_text(self, file: Any) -> None:
        """UTF-16 without a byte order mark can be valid UTF-8."""
        head = file.peek(1)[:256] if self._is_utf8() else b""
        if head.startswith(bytes(8)):
            raise Damaged("It holds only zero bytes at its start, as a file may after a crash.")
        if head.count(0) * 4 > len(head) and bytes(8) not in head:
            raise DataError(self._not_text("it is full of zero bytes, as UTF-16 is"))

    def _is_utf8(self) -> bool:
        return codecs.lookup(self.config.encoding or "utf-8").name in ("utf-8", "utf-8-sig")

    def _parse(self, unit: int, member: str | None, mark: Any) -> Iterator[Piece]:
        with self.storage.open(unit, member) as file:
            yield from self.parse(file, mark)


def _until_bad_byte(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Chunks of lines up to the first line that is not UTF-8, which raises."""
    for chunk in chunks:
        try:
            if not chunk.isascii():
                chunk.decode()
        except UnicodeDecodeError as error:
            yield chunk[: max(chunk.rfind(end, 0, error.start) for end in (b"\n", b"\r")) + 1]
            raise
        yield chunk
