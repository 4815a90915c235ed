"""Token files as a stream. A unit is a file, and a range of its bytes holds the rows that begin in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
from datasets import DownloadConfig

from samestep.config.token_files import TokenOptions
from samestep.errors import ConfigError, Damaged, DataError, SamestepError
from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.rows.filters import Filters
from samestep.rows.spans import list_array
from samestep.runtime.faults import retrying
from samestep.runtime.settings import Settings
from samestep.runtime.sharing import same_reads
from samestep.sources import ROW_OPTIONS, Layout, Piece, Stream, Trace, Visit
from samestep_adapters.datasets.storage import Storage, opening_failure
from samestep_adapters.datasets.storage.hub import Commits
from samestep_adapters.datasets.storage.listing import one_listing
from samestep_adapters.datasets.tokens import headers
from samestep_adapters.datasets.tokens.arrays import StoredArray
from samestep_adapters.datasets.tokens.borders import Borders, Ended, evenly
from samestep_adapters.datasets.tokens.headers import DatatroveIndex, Header, MegatronIndex
from samestep_adapters.datasets.tokens.listing import beside, ends_with, token_paths

_ROW_TOKENS = 32768
_LARGEST_VOCABULARY = 1 << 24
_TOKEN_BYTES = 4
"""What a token counts in `value_bytes`."""
_SAMPLED_FILES, _FILES_TRIED = 4, 8
_MOST_SCANNED_BYTES = 1 << 30


def open_token_files(
    arguments: dict[str, Any], filters: Filters | None, pins: dict[str, str] | None = None
) -> "TokenStream":
    options = TokenOptions.of(arguments, "The source of token files is not valid.")
    if filters and filters.names != ["length"]:
        raise ConfigError(f'Token files can be filtered by "length" alone, but the filters name {filters.names}.')
    config = DownloadConfig(token=options.token, storage_options=options.storage_options or {})
    try:
        commits = Commits(pins)
        with one_listing():
            patterns = [commits.in_pattern(pattern, config) for pattern in options.patterns]
            paths = retrying(lambda: token_paths(patterns, config))
            storage = Storage(paths, config)
        with same_reads():
            stream = retrying(lambda: TokenStream(storage, config, options, filters))
            retrying(stream.identity)
        stream.origin = commits.found, partial(open_token_files, arguments, filters)
    except SamestepError:
        raise
    except Exception as error:
        cause = opening_failure(error, [options.token, options.storage_options], pins)
        raise DataError(f"Cannot open the token files: {cause}") from None
    return stream


class TokenStream(Stream):
    """Rows of `input_ids`. A mark is a row's number in the range that is read, and the token at which it begins."""

    pure = marks_fit_any_size = True
    origin: tuple[dict[str, str], Callable[[dict[str, str]], Stream]]
    """The Hub commits that it reads, and how to open it at others."""

    def __init__(self, storage: Storage, config: Any, options: TokenOptions, filters: Filters | None) -> None:
        self.storage, self._config, self._options, self._filters = storage, config, options, filters
        self.units = len(storage.paths)
        self._companions: dict[str, Storage] = {}
        self._headers: dict[int, Header] = {}
        self._first: tuple[int, Header] | None = None
        self._first = self._first_sound_file()
        header = self._first[1]
        self._has_borders = header.format in (headers.MEGATRON, headers.DATATROVE) or header.row_tokens is not None
        if self._has_borders and (unused := options.given("eos_token_id", "row_tokens")):
            raise ConfigError(f"{unused[0]!r} has no effect on files that have borders of their own. Remove it.")

    def pins(self) -> dict[str, str]:
        return dict(self.origin[0])

    def pinned(self, pins: dict[str, str]) -> Stream:
        is_same = all(pins.get(name, commit) == commit for name, commit in self.pins().items())
        return self if is_same else self.origin[1](pins)

    def identity(self) -> dict[str, Any]:
        assert self._first is not None
        options, header = self._options, self._first[1]
        found = [f"{header.dtype} tokens" if header.format == headers.BARE else header.format]
        if not self._has_borders:
            found += [f"row_tokens={options.row_tokens or _ROW_TOKENS}", f"eos_token_id={options.eos_token_id}"]
        identity = {"pipeline": "tokens", "units": self.units, ROW_OPTIONS: ", ".join(found)}
        return identity | {"content of the files": self._content} | (self._filters.identity if self._filters else {})

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        return self.visit(Visit(unit), mark, size=size, pass_index=pass_index)

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        with self.storage.naming_errors(self.unit_name(visit.unit)):
            yield from self.storage.unchanged(visit.unit, self._pieces(visit, mark, size))

    def layout(self) -> Layout:
        return _TokenLayout(self)

    def unit_name(self, unit: int) -> str:
        return self.storage.name(unit)

    def files(self) -> Sequence[tuple[str, str]]:
        return self.storage.files()

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> Stream:
        if (
            settings.pack
            and settings.pack.seq_length > _ROW_TOKENS
            and not (self._has_borders or self._options.row_tokens)
        ):
            raise ConfigError(
                f"The token files of {name!r} are cut into rows of {_ROW_TOKENS} tokens, and a sample holds "
                f'{settings.pack.seq_length}. Set "row_tokens" to several times that.'
            )
        return self

    def rows_before(self, visit: Visit) -> int | None:
        """None if that would take too much reading."""
        if not visit.start:
            return 0
        is_costly = visit.start > _MOST_SCANNED_BYTES or not self.storage.is_local(visit.unit)
        if is_costly and self._options.eos_token_id is not None:
            return None
        with suppress(DataError, OSError), ExitStack() as stack:
            header, _, borders = self._open(visit, stack)
            return borders.rows_before(header.token_at(visit.start))
        return None

    @cached_property
    def _content(self) -> str:
        """A digest of a little of a few files, which tells other data of the same names and sizes."""
        chosen = range(0, self.units, -(-self.units // _SAMPLED_FILES))
        return f"{key(str([self.storage.content_digest(unit) for unit in chosen])):016x}"

    def _first_sound_file(self) -> tuple[int, Header]:
        """Damaged files are passed over here, since `skip_bad_units` may leave them out."""
        errors = []
        for unit in [unit for unit, size in enumerate(self.storage.sizes) if size != 0][:_FILES_TRIED]:
            try:
                with self.storage.naming_errors(self.unit_name(unit)), ExitStack() as stack:
                    return unit, self._header(unit, self._index(unit, stack))
            except Damaged as error:
                errors.append(error)
        raise errors[0] if errors else DataError(f"The data has no rows: {self.unit_name(0)} is empty, as are all.")

    def _pieces(self, visit: Visit, mark: Any, size: int) -> Iterator[Piece]:
        mark, first_wanted = (mark, 0) if mark is not None else visit.origin or (None, 0)
        number, place = mark or (0, None)
        most_tokens = -(-visit.piece_bytes // _TOKEN_BYTES) if visit.piece_bytes else None
        with ExitStack() as stack:
            if self.storage.sizes[visit.unit] == 0 and not self._index(visit.unit, stack):
                return
            header, tokens, borders = self._open(visit, stack)
            mask, width = self._loss_mask(visit.unit, header, stack), header.dtype.itemsize
            stop = header.tokens if visit.stop is None else min(header.token_at(visit.stop), header.tokens)
            found = borders.after(header.token_at(visit.start), number, place)
            for places in _runs(found, stop, size, most_tokens):
                lengths, (start, end) = np.diff(places), places[[0, -1]].tolist()
                columns = {"input_ids": self._checked(tokens.read(start, end), start)}
                columns |= {"loss_mask": mask.read(start, end)} if mask else {}
                numbers, borders.needed_from = np.arange(number, number + len(lengths)), end
                is_kept = (lengths > 0) & (numbers >= first_wanted)
                if self._filters:
                    is_kept &= self._filters.verdicts(pa.table({"length": lengths}))
                if not is_kept.all():
                    columns = {name: values[is_kept.repeat(lengths)] for name, values in columns.items()}
                rows = pa.table({name: list_array(values, lengths[is_kept]) for name, values in columns.items()})
                first, reach = max(number, first_wanted), header.first_byte + end * width
                trace = Trace(max(end - start, 1) * width, reach, numbers[is_kept], first, [mark, first], len(lengths))
                number += len(lengths)
                mark = [number, end]
                if number > first_wanted:
                    yield Piece(rows, mark, trace)

    def _checked(self, ids: Any, first: int) -> Any:
        """The ids in a type that every part of the loader takes."""
        limit = self._options.vocab_size or _LARGEST_VOCABULARY
        can_be_outside = len(ids) and (ids.dtype.kind == "i" or np.iinfo(ids.dtype).max >= limit)
        if can_be_outside and (ids.max() >= limit or (ids.dtype.kind == "i" and ids.min() < 0)):
            place = int(np.argmax((ids < 0) | (ids.astype(np.uint64) >= limit)))
            vocabulary = f"the vocabulary of {limit:,}" if self._options.vocab_size else "any vocabulary"
            raise DataError(
                f"Its token {first + place:,} has the id {ids[place]}, which is outside {vocabulary}. Check "
                '"dtype" and "vocab_size", and which tokenizer made the file.'
            )
        return ids.astype(np.int32, copy=False)

    def _open(self, visit: Visit, stack: ExitStack) -> tuple[Header, StoredArray, Borders]:
        index = self._index(visit.unit, stack)
        header, options = self._header(visit.unit, index), self._options
        file = stack.enter_context(self.storage.open_until(visit.unit, visit.stop))
        tokens = StoredArray(file, header.dtype, header.first_byte, header.tokens)
        if index:
            return header, tokens, index.borders(header)
        row_tokens = header.row_tokens or options.row_tokens or _ROW_TOKENS
        if options.eos_token_id is None:
            return header, tokens, evenly(header.tokens, row_tokens)
        return header, tokens, Ended(tokens, options.eos_token_id, row_tokens)

    def _header(self, unit: int, index: MegatronIndex | DatatroveIndex | None) -> Header:
        if unit in self._headers:
            return self._headers[unit]
        dtype = np.dtype(self._options.dtype).newbyteorder("<") if self._options.dtype else None
        if (size := self.storage.sizes[unit]) is None:
            raise FileNotFoundError("The file is gone, or its server does not tell its size.")
        if index:
            header = index.header(size)
        else:
            with self.storage.open(unit, buffer_bytes=0) as file:
                header = headers.header_of_array(file.read(headers.FIRST_BYTES), size, dtype)
        if self._first and header.format != self._first[1].format:
            raise DataError(
                f"It has {header.format}, but {self.unit_name(self._first[0])} has {self._first[1].format}. If an "
                "index is missing, put it back. Otherwise make a source of each format."
            )
        if dtype and size and dtype.itemsize != header.dtype.itemsize:
            raise DataError(f'It holds {header.dtype} tokens, but "dtype" is {dtype}. Remove "dtype".')
        if (end := self._options.eos_token_id or 0) > np.iinfo(header.dtype).max:
            raise DataError(f'Its {header.dtype} tokens cannot hold the "eos_token_id" {end}. Check that, and "dtype".')
        self._headers[unit] = header
        return header

    def _index(self, unit: int, stack: ExitStack) -> MegatronIndex | DatatroveIndex | None:
        path = self.storage.paths[unit]
        if ends_with(path, ".bin") and (found := self._companion(beside(path, ".idx", replacing=".bin"), stack)):
            return MegatronIndex(*found)
        if ends_with(path, ".ds") and (found := self._companion(beside(path, ".index"), stack)):
            return DatatroveIndex(*found)
        return None

    def _loss_mask(self, unit: int, header: Header, stack: ExitStack) -> StoredArray | None:
        """datatrove can write a byte for each token, which is 0 where that token is not to be trained on."""
        path = self.storage.paths[unit]
        if not (ends_with(path, ".ds") and (found := self._companion(beside(path, ".loss"), stack))):
            return None
        if found[1] != header.tokens:
            raise Damaged(f"It has {header.tokens:,} tokens, but the .loss file beside it has {found[1]:,} bytes.")
        return StoredArray(found[0], "i1", 0, header.tokens)

    def _companion(self, path: str, stack: ExitStack) -> tuple[IO[bytes], int] | None:
        """An open file and its size, if it is there. It must be the file that was first seen."""
        storage = self._companions.setdefault(path, Storage([path], self._config))
        if (size := storage.sizes[0]) is None:
            return None
        file = stack.enter_context(storage.open(0, buffer_bytes=0))
        return next(storage.unchanged(0, [(file, size)]))


class _TokenLayout(Layout):
    def __init__(self, stream: TokenStream) -> None:
        super().__init__(stream.storage.stored_files())
        self._stream, self.is_remote = stream, stream.storage.is_remote
        self._rows_before: dict[Visit, int | None] = {}

    def is_divisible(self, unit: int) -> bool:
        return True

    def borders(self, unit: int) -> Sequence[int]:
        return range(self._stream.storage.sizes[unit] or 0)

    def probe(self, unit: int) -> int:
        return self._stream.storage.probe(unit)

    def locate(self, visit: Visit, number: int) -> tuple[str, int] | None:
        if (start := Visit(visit.unit, visit.start)) not in self._rows_before:
            self._rows_before[start] = self._stream.rows_before(start)
        before = self._rows_before[start]
        return None if before is None else (self._stream.unit_name(visit.unit), before + number)


def _runs(borders: Iterator[Ints], stop: int, most_rows: int, most_tokens: int | None) -> Iterator[Ints]:
    """The borders of each piece, up to the row that begins at or after `stop`."""
    places = np.empty(0, np.int64)
    for more in borders:
        places = np.concatenate([places, more])
        while len(places):
            if places[0] >= stop:
                return
            until = min(int(places[0]) + most_tokens, stop) if most_tokens else stop
            if (rows := min(int(places.searchsorted(until)), most_rows)) >= len(places):
                break
            yield places[: rows + 1]
            places = places[rows:]
