"""The source for a hand-written stream: anything with `__iter__`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from samestep.errors import DataError, SamestepError
from samestep.order.keys import key
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import catching_up, tick
from samestep.runtime.settings import Settings
from samestep.runtime.torch_internals import WorkerInfo, set_worker_info
from samestep.runtime.workers import in_one_worker
from samestep.sources import Piece, Stream
from samestep.sources.passes import History, LocalPass, OpenPass
from samestep.sources.snapshots import file_offsets, snapshot

_MAX_PIECE_ROWS = 1024
_DIGEST, _RANDOM_DIGEST = "digest of the first rows", "digest of the first rows, which are drawn at random"


@dataclass(frozen=True)
class Seeds:
    """The global generators are seeded anew every `rows` rows. Saved orders depend on this."""

    seed: int = 0
    name: str = ""
    rows: int = _MAX_PIECE_ROWS

    def at(self, pass_index: int, row: int = 0) -> int:
        return key(self.seed, self.name, "piece", pass_index, 0, row // self.rows)

    def before(self, pass_index: int, row: int) -> int | None:
        """The new seed for a row inside a pass, if it gets one."""
        return self.at(pass_index, row) if row and not row % self.rows else None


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
        self._data, self._seeds = data, Seeds()
        self._settings: Settings | None = None
        self._forget()

    def read_by(self, name: str, round_rows: int, settings: Settings) -> Self:
        stream = copy.copy(self)
        stream._seeds, stream._settings = Seeds(settings.seed, name, min(round_rows, _MAX_PIECE_ROWS)), settings
        stream._forget()
        return stream

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        taken = mark or 0
        if self._paused and self._paused[1] != self._look():
            self._drop_paused()  # Other code has iterated or changed the object.
        while rows := (current := self._open_at(pass_index, taken)).take(size):
            taken = current.taken
            self._paused = current, self._look()
            yield Piece(rows, taken)
        current.close()
        self._require_whole_stream()

    def unit_name(self, unit: int) -> str:
        return f"the {type(self._data).__name__}"

    def identity(self) -> dict[str, Any]:
        if self._identifying:
            return {}  # A signal handler saves a state while the first rows are being read.
        try:
            self._identifying = True
            return {_RANDOM_DIGEST if self._first.draws else _DIGEST: self._first.digest}
        finally:
            self._identifying = False

    def matches(self, identity: dict[str, Any]) -> bool:
        if not identity:
            return True
        if self._first.draws:
            # Format 1 drew these rows under another seed. The digests of its open round still tell other data.
            return _DIGEST in identity or identity.get(_RANDOM_DIGEST) == self._first.digest
        return identity.get(_DIGEST) == self._first.digest

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_paused": None}

    def _forget(self) -> None:
        vars(self).pop("_first", None)
        self._paused, self._history = None, History()
        self._first_digests: dict[int, str] = {}

    def _look(self) -> Any:
        return snapshot(self._data), file_offsets(self._data)

    def _drop_paused(self) -> None:
        paused, self._paused = self._paused, None
        if paused:
            paused[0].close()

    def _open_at(self, pass_index: int, taken: int) -> OpenPass:
        """The pass after `taken` rows. It is not left as the paused one, so that an error or an interrupt drops it."""
        current, self._paused = self._paused[0] if self._paused else None, None
        if not (current and current.index == pass_index and current.taken <= taken):
            current = self._open(pass_index)
        with catching_up(taken, " rows") as report:
            for done in current.skip_to(taken):
                report(done)
        return current

    def _open(self, pass_index: int) -> OpenPass:
        current = self._new_pass(pass_index)
        self._first_digests = {index: each for index, each in self._first_digests.items() if index in (0, pass_index)}
        if self._first_digests.setdefault(pass_index, current.first_digest) != current.first_digest:
            raise DataError(
                f"Pass {pass_index} of {self.unit_name(0)} had to be read again, and began with other rows, so rows "
                "would be lost or repeated. Make __iter__ start from the beginning, with an order that depends only "
                "on set_epoch(). A stream that can be read only once needs samestep.prepare(DataLoader(stream)), or "
                "num_workers=0."
            )
        return current

    def _new_pass(self, pass_index: int) -> OpenPass:
        settings = self._settings
        # A loader's workers get a new copy of the stream in each epoch, and replaying for them is rarely of use.
        if pass_index and (not (settings and settings.num_workers) or settings.repeat or self._first.differ_next_time):
            for _ in self._history.catch_up(pass_index, self._begin):
                tick()
        return self._history.open(pass_index, self._begin)

    def _begin(self, index: int) -> LocalPass:
        return LocalPass(self._data, index, self._seeds.at(index), partial(self._seeds.before, index))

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
            self._first_digests[0] = first.digest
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
