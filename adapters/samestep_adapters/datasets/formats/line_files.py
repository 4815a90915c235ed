"""What the readers of JSON, CSV and text files share."""

import codecs
import contextlib
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from samestep.errors import Damaged, DataError
from samestep.runtime.progress import catching_up
from samestep.sources import Piece, Trace, Visit
from samestep_adapters.datasets.formats.files import CHUNK_BYTES, Files
from samestep_adapters.datasets.formats.schemas import cast, cast_where_possible
from samestep_adapters.datasets.parts.pieces import counted, cut

_SAMPLED_FILES = 16
SAMPLE_BYTES = 2 << 20
_LEAST_HEAD_BYTES, _HEAD_BYTES = 64, 4 << 20
_MOST_BYTES_TO_COUNT = 1 << 30
_LONGEST_LINE_BYTES = 512 << 20


class LineFiles(Files):
    """Files of text that are parsed from front to back, also inside archives."""

    @abstractmethod
    def parse(self, file: IO[bytes], mark: Any, stop: int | None) -> Iterator[Piece]:
        """The rows from a mark on. Where `has_row_lines`, that is an offset, and no line from `stop` on is read."""

    def has_row_lines(self, start: bytes | None = None) -> bool:
        """Whether each line can be parsed alone. `start` is the beginning of a file, if that is known."""
        return False

    def count_rows(self, lines: bytes) -> int:
        return sum(not line.isspace() for line in lines.splitlines(keepends=True))

    def is_divisible(self, unit: int) -> bool:
        return self._has_ranges(unit) and self._any_have_row_lines

    def borders(self, unit: int) -> Sequence[int]:
        return range(self.storage.sizes[unit] or 0) if self._is_seen_to_have_row_lines(unit) else ()

    def _has_ranges(self, unit: int) -> bool:
        has_byte_lines = self._is_utf8() or "\n".encode(self.config.encoding) == b"\n"
        return self.has_row_lines() and has_byte_lines and self.storage.is_plain(unit)

    @cached_property
    def _any_have_row_lines(self) -> bool:
        units = [unit for unit in range(self.units) if self._has_ranges(unit)]
        return any(map(self._is_seen_to_have_row_lines, units[:: len(units) // _SAMPLED_FILES + 1]))

    def _is_seen_to_have_row_lines(self, unit: int) -> bool:
        with contextlib.suppress(DataError), self.storage.naming_errors(self.name(unit)):
            return self._begins_with_row_lines(unit)
        return False  # A damaged file fails when it is read.

    def rows_before(self, visit: Visit) -> int | None:
        if not visit.start or not self.storage.is_local(visit.unit) or visit.start > _MOST_BYTES_TO_COUNT:
            return None if visit.start else 0
        known = self._rows_before.setdefault(visit.unit, {0: 0})
        if visit.start not in known:
            start = max(offset for offset in known if offset < visit.start)
            with contextlib.suppress(OSError, UnicodeError, DataError), self.storage.open(visit.unit) as file:
                chunks = self.chunks(file, _next_line(file, start), stop=visit.start)
                known[visit.start] = known[start] + sum(self.count_rows(chunk) for chunk, _ in chunks)
        return known.get(visit.start)

    @cached_property
    def _rows_before(self) -> dict[int, dict[int, int]]:
        return {}

    def typed(self, table: pa.Table) -> pa.Table:
        """Parsed rows in the declared types, if there are any."""
        if self.declared:
            return cast(table, self.schema)
        return cast_where_possible(table, self.schema) if self.has_format_1_values else table

    def pieces(self, visit: Visit, mark: Any, size: int) -> Iterator[Piece]:
        return cut(lambda inner: self._parsed(visit, inner), mark, size, visit.piece_bytes)

    def _parsed(self, visit: Visit, mark: Any) -> Iterator[Piece]:
        unit = visit.unit
        try:
            if self.storage.is_archive(unit):
                members = self.storage.members(unit)
                yield from counted((each.rows for name in members for each in self._parse(unit, name, None)), mark)
            elif self._has_ranges(unit) and (self._keeps_bytes() or visit.piece_bytes):
                yield from self._range(visit, mark)
            elif self.storage.sizes[unit] != 0 and not visit.start:  # A file without ranges lies wholly in its first.
                yield from self._parse(unit, None, mark)
        except UnicodeError as error:
            raise Damaged(self._not_text(error)) from None

    def _range(self, visit: Visit, mark: Any) -> Iterator[Piece]:
        """The lines that begin in a range. A file whose lines are no rows lies wholly in its first range."""
        unit, start, stop = visit[:3]
        stop = stop if self._keeps_bytes() else stop or self.storage.sizes[unit]
        if (start or stop) and not self._begins_with_row_lines(unit):
            if start:
                return
            stop = None
        with self.storage.open_until(unit, stop) as file:
            mark = _next_line(file, start) if mark is None and start else mark
            done = mark if isinstance(mark, int) else start
            for rows, after, _ in self.parse(file, mark, stop):
                # The mark is no offset in a file whose lines are no rows, or just before damage.
                yield Piece(rows, after, Trace(after - done, after) if isinstance(after, int) else None)
                done = after if isinstance(after, int) else done

    def _begins_with_row_lines(self, unit: int) -> bool:
        if unit not in self._heads:
            with self.storage.open_until(unit, 1) as file:
                self._refuse_wide_text(file)
                head = file.peek(1)[:_LEAST_HEAD_BYTES]
                if self.has_row_lines(head):  # An array may be one line of any length.
                    lines = (line for line in iter(partial(file.readline, _HEAD_BYTES), b"") if not line.isspace())
                    head = next(lines, b"")
                    head += next(lines, b"") if head.endswith(b"\n") else b""
                self._heads[unit] = self.has_row_lines(head)
        return self._heads[unit]

    @cached_property
    def _heads(self) -> dict[int, bool]:
        return {}

    def _not_text(self, cause: object) -> str:
        return (
            f"It is not {self.config.encoding or 'utf-8'} text ({cause}). "
            'Save it as UTF-8, or pass its `encoding`, or encoding_errors="replace".'
        )

    def sample[T](self, infer: Callable[[IO[bytes], int], Iterator[T]], budgets: dict[int, int]) -> Iterator[T]:
        """What `infer` finds in some files, given the bytes that it may read from each."""

        def found(index: int) -> Iterator[T]:
            # A damaged file fails when it is read.
            with contextlib.suppress(DataError), self.storage.naming_errors(self.name(index)):
                member = self.storage.members(index)[0] if self.storage.is_archive(index) else None
                # A little more, so that the rest of the last line needs no second request.
                with self.storage.open(index, member, budgets[index] + budgets[index] // 16) as file:
                    yield from infer(file, budgets[index])

        # The first file comes alone, since the caller may need no more.
        for indices in list(budgets)[:1], list(budgets)[1:]:
            lists = self.storage.each(lambda index: list(found(index)), indices) if self.storage.is_remote else None
            yield from chain.from_iterable(lists or map(found, indices))

    def budgets(self, *, less_if_remote: bool) -> dict[int, int]:
        """A few files from all over the list, each with the bytes that a sample may read from it."""
        indices = [index for index, size in enumerate(self.storage.sizes) if size != 0]
        indices = indices[:: -(-len(indices) // _SAMPLED_FILES) or 1]
        total = SAMPLE_BYTES
        if less_if_remote and not self.storage.is_local(0):
            total = min(total, self.storage.total_bytes // 256)
        return {index: max(total // len(indices), 1024) for index in indices}

    def text(self, file: IO[bytes], newline: str | None = None) -> IO[str]:
        """A file as text, without its byte order mark."""
        self._refuse_wide_text(file)
        encoding = "utf-8-sig" if self._is_utf8() else self.config.encoding
        return io.TextIOWrapper(file, encoding, self.config.encoding_errors, newline)

    def chunks(
        self, file: IO[bytes], offset: int, size: int = CHUNK_BYTES, stop: int | None = None
    ) -> Iterator[tuple[bytes, int]]:
        """Chunks of whole lines from `offset` on, each with the offset after it. Both count the bytes of UTF-8.

        With a `stop` they count the file's own bytes.
        """
        is_recoded = stop is not None and not self._keeps_bytes()
        if self._keeps_bytes() or is_recoded:
            if not offset:
                self._refuse_wide_text(file)
            elif file.seekable():
                file.seek(offset)
            position = offset if file.seekable() else 0
            lines = self._whole_lines(file, size, not position, stop)
            lines = lines if is_recoded else _until_bad_byte(lines)
        else:
            text, position = self.text(file, newline=""), 0
            lines = self._whole_lines(text, size, True)
        with catching_up(offset, "B") as report:
            for chunk in lines:
                start, position = position, position + len(chunk)
                report(position)
                if position > offset:
                    is_first = not (start or offset)
                    chunk = chunk.removeprefix(codecs.BOM_UTF8) if is_first else chunk[max(offset - start, 0) :]
                    codec = self.config.encoding or "utf-8", self.config.encoding_errors or "strict"
                    yield chunk.decode(*codec).encode(errors="replace") if is_recoded else chunk, position

    def is_one_document(self, start: bytes) -> bool:
        """Whether a file that starts so is parsed whole, and so may be one line of any length."""
        return False

    def _whole_lines(self, file: Any, size: int, at_start: bool, stop: int | None = None) -> Iterator[bytes]:
        """`size` bytes or characters at a time, and the rest of the line. The lines before an error come before it."""
        is_text, limit = isinstance(file, io.TextIOBase), _LONGEST_LINE_BYTES
        read, as_bytes = (file.read, str.encode) if is_text else (file.read1, bytes)
        while stop is None or file.tell() < stop:
            parts: list[bytes] = []
            try:
                # The rest of the line begins at the range's last byte at the latest.
                wanted = size if stop is None else min(size, stop - 1 - file.tell())
                while wanted and (part := read(wanted)):
                    parts.append(as_bytes(part))
                    wanted -= len(part)
                if wanted and not parts:
                    return
                if at_start and parts and self.is_one_document(parts[0]):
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

    def _keeps_bytes(self) -> bool:
        """Whether offsets in the text are those in the file."""
        return self._is_utf8() and self.config.encoding_errors in (None, "strict")

    def _is_utf8(self) -> bool:
        return codecs.lookup(self.config.encoding or "utf-8").name in ("utf-8", "utf-8-sig")

    def _parse(self, unit: int, member: str | None, mark: Any) -> Iterator[Piece]:
        with self.storage.open(unit, member) as file:
            yield from self.parse(file, mark, None)


def _next_line(file: IO[bytes], offset: int) -> int:
    """Where the first line begins that does not begin before an offset."""
    if offset:
        file.seek(offset - 1)
        while (part := file.readline(CHUNK_BYTES)) and not part.endswith(b"\n"):
            pass
    return file.tell()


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
