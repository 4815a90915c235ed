"""The source for a hand-written stream: anything with `__iter__`."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

from samestep.errors import DataError, SamestepError
from samestep.rows.digest import digest
from samestep.runtime.faults import read_error, retrying
from samestep.runtime.progress import catching_up, tick
from samestep.runtime.settings import Settings
from samestep.runtime.workers import in_workers
from samestep.sources import Piece, Stream
from samestep.sources.trips import (
    LocalTrip,
    Seeds,
    Trip,
    WorkerInfo,
    file_offsets,
    may_depend_on_history,
    pose_as,
    repeat_passes,
    snapshot,
)

_FIRST_ROWS, _MAX_PIECE_ROWS = 4, 1024
_DIGEST, _RANDOM_DIGEST = "digest of the first rows", "digest of the first rows, which are drawn at random"


class _Start(NamedTuple):
    """What the first rows of the first pass show."""

    digest: str
    draws: bool
    asked: set[str]
    """What the stream wanted to know about its worker."""
    moves_on: bool = False
    """True if a second trip was seen to begin with other rows."""


class OpenPass:
    """A trip whose first rows have been looked at. They are kept, and handed out in their turn."""

    def __init__(self, trip: Trip, pass_index: int) -> None:
        self.trip, self.pass_index, self.taken = trip, pass_index, 0
        self.left_as: Any = None
        """A snapshot of the stream object at the latest pause."""
        self._ahead: list[Any] = []
        self._error: Exception | None = None
        trip.fill(self._ahead, _FIRST_ROWS)
        self.digest = digest(self._ahead)

    def take(self, count: int) -> list[Any]:
        """Up to `count` rows, and none at the end. An error is raised only after the rows before it."""
        rows, self._ahead = self._ahead[:count], self._ahead[count:]
        try:
            if self._error is None:
                self.trip.fill(rows, count - len(rows))
        except Exception as error:
            self._error = error
        if self._error and not rows:
            raise self._error
        self.taken += len(rows)
        return rows


class Reiterable(Stream):
    """One unit, with one `iter()` for each pass. A resume replays the pass up to its place."""

    recognises_itself = True
    _identifying = False
    _paused: OpenPass | None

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
        if self._paused and self._paused.left_as != self._look():
            self.close()  # Somebody else has iterated or changed the object.
        while True:
            current = self._open_at(pass_index, taken)
            if not (rows := current.take(size)):
                current.trip.close()
                self._due = pass_index + 1
                return self._check_workers()
            taken = current.taken
            self._pause(current)
            yield Piece(rows, taken)

    def unit_name(self, unit: int) -> str:
        return f"the {type(self._data).__name__}"

    def identity(self) -> dict[str, Any]:
        if self._identifying:
            return {}  # A signal handler saves a state while the first rows are being read.
        try:
            self._identifying = True
            return {_RANDOM_DIGEST if self._start.draws else _DIGEST: self._start.digest}
        finally:
            self._identifying = False

    def matches(self, identity: dict[str, Any]) -> bool:
        if not identity:
            return True
        if self._start.draws:
            # Format 1 drew these rows under another seed. The digests of its open round still tell other data.
            return _DIGEST in identity or identity.get(_RANDOM_DIGEST) == self._start.digest
        return identity.get(_DIGEST) == self._start.digest

    def close(self) -> None:
        """Drop the trip that is under way."""
        paused, self._paused = self._paused, None
        if paused:
            paused.trip.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_paused": None}

    def _trip(self, pass_index: int) -> Trip:
        return LocalTrip(self._data, self._seeds, pass_index)

    def _look(self) -> Any:
        return snapshot(self._data), file_offsets(self._data)

    def _keeps_history(self) -> bool:
        """Whether a pass may depend on those before it. A loader's workers get a new copy of the stream each epoch."""
        settings = self._settings
        return not (settings and settings.num_workers) or settings.repeat or self._start.moves_on

    def _forget(self) -> None:
        vars(self).pop("_start", None)
        self._paused = None
        self._due = 0
        """The first pass that the stream object has not been through."""
        self._digests: dict[int, str] = {}

    @cached_property
    def _start(self) -> _Start:
        settings = self._settings
        try:
            if not (settings and settings.num_workers):
                self._pause(current := retrying(lambda: self._resume(0, 0), self._retries))
                return _Start(current.digest, current.trip.draws, set())
            # User code that opens a file must not run here and then share that file with the forked workers.
            (start,) = in_workers(self._probe, [None], 1, pin_memory=False, timeout=settings.timeout)
        except SamestepError:
            raise
        except Exception as error:
            raise read_error(f"the first rows of {self.unit_name(0)}", error, "Repair the stream.") from None
        if not start.asked:
            self._digests[0] = start.digest
        return start  # type: ignore[no-any-return]

    @property
    def _retries(self) -> int:
        return self._settings.read_retries if self._settings else 0

    def _probe(self, _: None) -> _Start:
        pose_as(info := WorkerInfo(0, 1, 0, self._data))
        current = retrying(lambda: self._open(0), self._retries)
        moves_on = current.trip.changes and OpenPass(self._trip(0), 0).digest != current.digest
        return _Start(current.digest, current.trip.draws, info.asked, moves_on)

    def _check_workers(self) -> None:
        start = vars(self).get("_start")
        if start and start.asked == {"id"} and self._settings and self._settings.num_workers > 1:
            raise DataError(
                f"{type(self._data).__name__} picks its rows by its worker's id, but a Loader reads a stream as a "
                "whole, so the other workers' rows are missing. Use samestep.prepare(DataLoader(stream, "
                "num_workers=...)), which gives each worker its share."
            )

    def _pause(self, current: OpenPass) -> None:
        current.left_as, self._paused = self._look(), current

    def _open_at(self, pass_index: int, taken: int) -> OpenPass:
        """The pass after `taken` rows. It is not paused while it runs, so that an error or an interrupt drops it."""
        if self._keeps_history():
            repeat_passes(self._due, pass_index, self._repeat)
        self._due = pass_index
        current = self._resume(pass_index, taken)
        with catching_up(taken, " rows") as report:
            while current.taken < taken and current.take(min(_MAX_PIECE_ROWS, taken - current.taken)):
                report(current.taken)
        return current

    def _repeat(self, pass_index: int) -> str | None:
        earlier = self._resume(pass_index, None)
        while may_depend_on_history(self._data, earlier.trip.changes) and earlier.take(_MAX_PIECE_ROWS):
            tick()
        earlier.trip.close()
        return earlier.digest if earlier.trip.changes else None

    def _resume(self, pass_index: int, taken: int | None) -> OpenPass:
        """The paused trip, if it is of this pass and not past `taken` rows. Otherwise a new one."""
        paused = self._paused
        if paused and paused.pass_index == pass_index and (taken is None or paused.taken <= taken):
            self._paused = None
            return paused
        self.close()
        return self._open(pass_index)

    def _open(self, pass_index: int) -> OpenPass:
        current = OpenPass(self._trip(pass_index), pass_index)
        if self._digests.setdefault(pass_index, current.digest) != current.digest:
            raise DataError(
                f"Pass {pass_index} of {self.unit_name(0)} had to be read again, and began with other rows, so rows "
                "would be lost or repeated. Make __iter__ start from the beginning, with an order that depends only "
                "on set_epoch(). A stream that can be read only once needs samestep.prepare(DataLoader(stream)), or "
                "num_workers=0."
            )
        self._digests = {index: value for index, value in self._digests.items() if index in (0, pass_index)}
        return current
