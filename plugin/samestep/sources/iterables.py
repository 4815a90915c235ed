"""The source for a hand-written stream: anything with `__iter__`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from samestep.errors import DataError, SamestepError
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import catching_up, tick
from samestep.runtime.settings import Settings
from samestep.runtime.torch_internals import WorkerInfo, set_worker_info
from samestep.runtime.workers import in_one_worker
from samestep.sources import Piece, Stream
from samestep.sources.passes import History, LocalPass, OpenPass, Seeds
from samestep.sources.snapshots import file_offsets, snapshot

_MAX_PIECE_ROWS = 1024
_DIGEST, _SEEDED, _KEY = "digest of the first rows", "random generators", "seed and name"


class _FirstRows(NamedTuple):
    """What the first rows of the first pass show."""

    digest: str
    draws: bool
    asked: frozenset[str] = frozenset()
    """What the stream wanted to know about its worker."""
    differ_next_time: bool = False
    """True if a second `iter()` was seen to begin with other rows."""


class IterableStream(Stream):
    """One unit, with one `iter()` for each pass. A resume replays the pass up to its place.

    A pass stays open between two calls of `read`, so that no row is made twice.
    """

    recognises_itself = True
    _identifying = False
    _paused: tuple[OpenPass, Any] | None
    """The pass that is under way, and how the stream object looked when its latest rows had been read."""

    def __init__(self, data: Any) -> None:
        self._data, self._seeds = data, Seeds(0, "", _MAX_PIECE_ROWS)
        self._settings: Settings | None = None
        self._forget()

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> Self:
        return self._with(_seeds=Seeds(settings.seed, name, min(round_rows, _MAX_PIECE_ROWS)), _settings=settings)

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        taken = mark or 0
        if self._paused and self._paused[1] != self._look():
            self.close()  # Other code has iterated or changed the object.
        while rows := (current := self._open_at(pass_index, taken)).take(size):
            taken = current.taken
            self._paused = current, self._look()
            yield Piece(rows, taken)
        self._require_whole_stream()

    def leading_rows(self, unit: int) -> list[Any]:
        current = self._open_at(0, 0)
        rows = current.peek(1)
        self._paused = current, self._look()
        return rows

    def unit_name(self, unit: int) -> str:
        return f"the {type(self._data).__name__}"

    def identity(self) -> dict[str, Any]:
        if self._identifying:
            return {}  # A signal handler saves a state while the first rows are being read.
        try:
            self._identifying = True
            identity = {_DIGEST: self._first.digest, _KEY: [self._seeds.seed, self._seeds.name]}
            return identity | ({} if self._seeds.as_in_format_1 else {_SEEDED: "seeded per pass"})
        finally:
            self._identifying = False

    def matches(self, identity: dict[str, Any]) -> bool:
        """An identity also says how its stream was read. If it matches, this stream is read that way from here on."""
        if not identity:
            return True
        other = self._read_as(identity)
        # Format 1 drew the first rows under another seed. The digests of its open round still tell other data.
        found = identity.get(_DIGEST) == other._first.digest or (other._seeds.as_in_format_1 and other._first.draws)
        if other is not self:
            if found:
                self.__dict__, other.__dict__ = other.__dict__, self.__dict__
            other.close()
        return found

    def close(self) -> None:
        """Drop the pass that is under way."""
        self._paused = None
        self._history.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_paused": None}

    def _read_as(self, identity: dict[str, Any]) -> Self:
        """This stream, or a copy of it if the identity's was read in another way."""
        seeds = replace(self._seeds, as_in_format_1=_SEEDED not in identity)
        match identity.get(_KEY):
            case [int(seed), str(name)]:  # With a revision's new seed or name, it might give its rows in another order.
                seeds = replace(seeds, seed=seed, name=name)
        return self if seeds == self._seeds else self._with(_seeds=seeds)

    def _with(self, **attributes: Any) -> Self:
        """A copy that has read nothing yet."""
        other = copy.copy(self)
        vars(other).update(attributes)
        other._forget()
        return other

    def _forget(self) -> None:
        vars(self).pop("_first", None)
        self._paused, self._history = None, History[Any](self._data)

    def _look(self) -> Any:
        return snapshot(self._data), file_offsets(self._data)

    def _open_at(self, pass_index: int, taken: int) -> OpenPass:
        """The pass, at the row after `taken`. `_paused` is cleared, so that an error or an interrupt drops the pass."""
        current, self._paused = self._paused[0] if self._paused else None, None
        if not (current and current.index == pass_index and current.taken <= taken):
            current = self._open(pass_index)
        with catching_up(taken, " rows") as report:
            for done in current.skip_to(taken):
                report(done)
        return current

    def _open(self, pass_index: int) -> OpenPass:
        settings = self._settings
        # Each epoch's workers get a fresh copy of the stream, so earlier passes matter there only if it counts them.
        if pass_index and (not (settings and settings.num_workers) or settings.repeat or self._first.differ_next_time):
            for _ in self._history.catch_up(pass_index, self._begin):
                tick()
        return self._history.open(pass_index, self._begin)  # type: ignore[no-any-return]

    def _begin(self, index: int) -> LocalPass:
        return LocalPass(self._data, index, self._seeds)

    @cached_property
    def _first(self) -> _FirstRows:
        settings = self._settings
        open_first = partial(retrying, partial(self._open_at, 0, 0), settings.read_retries if settings else 0)
        try:
            if not (settings and settings.num_workers):
                current = open_first()
                self._paused = current, self._look()
                return _FirstRows(current.first_digest, current.draws)
            first = in_one_worker(partial(self._first_in_worker, open_first), settings.timeout)
        except SamestepError:
            raise
        except Exception as error:
            raise read_error(f"the first rows of {self.unit_name(0)}", error, "Repair the stream.") from None
        if not first.asked:
            self._history.first_digests[0] = first.digest
        return first

    def _first_in_worker(self, open_first: Callable[[], OpenPass]) -> _FirstRows:
        set_worker_info(info := WorkerInfo(0, 1, self._data))
        current = open_first()
        differ = self._begin(0).first_digest != current.first_digest
        return _FirstRows(current.first_digest, current.draws, frozenset(info.asked), differ)

    def _require_whole_stream(self) -> None:
        first = vars(self).get("_first")
        if first and first.asked == {"id"} and self._settings and self._settings.num_workers > 1:
            raise DataError(
                f"{type(self._data).__name__} picks its rows by its worker's id, but a Loader reads a stream as a "
                "whole, so the other workers' rows are missing. Use samestep.prepare(DataLoader(stream, "
                "num_workers=...)), which gives each worker its share."
            )
