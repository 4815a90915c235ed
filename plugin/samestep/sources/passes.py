"""Passes over a hand-written stream, made as a DataLoader would make them: `set_epoch`, then one `iter()`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

from samestep.errors import DataError
from samestep.order.keys import key
from samestep.rows.digest import digest
from samestep.runtime.seeding import PrivateGenerators, comparable, seed_generators
from samestep.sources.copies import copied
from samestep.sources.snapshots import snapshot

_FIRST_ROWS, _ROWS_PER_TICK = 4, 256
_REMEMBERED_PASSES = 1024


@dataclass(frozen=True)
class Seeds:
    """The seeds of the global generators while a stream is read. Saved orders depend on them."""

    seed: int
    name: str
    rows: int
    as_in_format_1: bool = False
    """If set, there is a new seed every `rows` rows. That breaks a stream that seeds the generators itself."""
    worker: int = 0
    """The number of a worker that must not draw what the others draw."""

    def at(self, pass_index: int) -> int:
        """The seed with which a pass starts."""
        # NumPy is seeded with the upper half alone, so a worker's number goes into both halves.
        return (self._start(pass_index) + self.worker * (2**32 + 1)) % 2**64

    def before(self, pass_index: int, row: int) -> int | None:
        """The new seed for a row, if it gets one."""
        return self._renewed(pass_index, row // self.rows) if self.as_in_format_1 and not row % self.rows else None

    def _start(self, pass_index: int) -> int:
        return key(self.seed, self.name, "piece", pass_index, 0, 0)

    def _renewed(self, pass_index: int, number: int) -> int | None:
        return key(self.seed, self.name, "piece", pass_index, 0, number) if number else None


class OpenPass(ABC):
    """The rows of one pass, from front to back."""

    draws = False
    """Whether the rows so far have drawn from the global generators."""

    def __init__(self, index: int) -> None:
        self.index, self.taken = index, 0
        self.is_broken = False
        """True once it has been closed, or an error or an interrupt has stopped it."""
        self._ahead: list[Any] = []
        self._error: Exception | None = None

    @cached_property
    def first_digest(self) -> str:
        """A digest of the first rows. Ask for it before the first `take`."""
        return digest(self.peek(_FIRST_ROWS))

    def peek(self, count: int) -> list[Any]:
        """The next rows, which `take` will still give."""
        if count > len(self._ahead):
            was_broken, self.is_broken = self.is_broken, True
            self._read(self._ahead, count - len(self._ahead))
            self.is_broken = was_broken
        return self._ahead[:count]

    def take(self, count: int) -> list[Any]:
        """Up to `count` rows, and none at the end. An error is raised only after the rows before it."""
        try:
            if self._error is None:
                self.peek(count)
        except Exception as error:
            self._error = error
        rows, self._ahead = self._ahead[:count], self._ahead[count:]
        if self._error and not rows:
            raise self._error
        self.taken += len(rows)
        return rows

    def skip_to(self, row: int) -> Iterator[int]:
        """Take the rows before `row`, or all that are left. It yields the count now and then, to show progress."""
        while self.taken < row and self.take(min(row - self.taken, _ROWS_PER_TICK)):
            yield self.taken

    def close(self) -> None:
        self.is_broken = True

    @abstractmethod
    def _read(self, rows: list[Any], count: int) -> None:
        """Append `count` rows, or fewer at the end. After an error, `rows` has those before it."""


class LocalPass(OpenPass):
    """A pass in this process, under random generators of its own.

    `set_up` runs first. `first_row` is the number of the first row, if the stream will be made to jump there.
    """

    def __init__(
        self, stream: Any, index: int, seeds: Seeds, set_up: Callable[[], None] = lambda: None, first_row: int = 0
    ) -> None:
        super().__init__(index)
        self._stream, self.generators = stream, PrivateGenerators()
        self.generators.call(seed_generators, seeds.at(index))
        self.generators.call(set_up)
        if callable(set_epoch := getattr(stream, "set_epoch", None)):
            self.generators.call(set_epoch, index)
        self._rows = _rows_of(stream, (seeds.before(index, row) for row in count(first_row)))
        self._at_start, self._has_begun = snapshot(stream), False
        self.has_ended = False
        self.changes_stream = False
        """Whether the first rows or the end of the pass have changed the stream object."""

    def close(self) -> None:
        super().close()
        self._rows.close()

    def _read(self, rows: list[Any], count: int) -> None:
        states, wanted = self.generators.states, len(rows) + count
        self.generators.call(rows.extend, islice(self._rows, count))
        self.has_ended |= len(rows) < wanted
        self.draws = self.draws or comparable(states) != comparable(self.generators.states)
        if self.has_ended or not self._has_begun:
            now = snapshot(self._stream)
            self.changes_stream |= now != self._at_start or now.holds_iterator
        self._has_begun = True


class History[P: OpenPass]:
    """The passes that one stream object has been through.

    A stream may carry something from pass to pass, as when it counts its epochs or shuffles in place. So a new object,
    as after a restart, must go through the earlier passes before it gives a later one. And a pass that is read again,
    as after an interrupt, must be seen to begin as it did before.
    That check is left out if the caller `rewinds` the stream with its `load_state_dict`.
    """

    def __init__(self, stream: Any, rewinds: bool = False) -> None:
        self._stream, self._rewinds = stream, rewinds
        self.latest: P | None = None
        self.due = 0
        """The pass after the latest one that was opened."""
        self.first_digests: dict[int, str | None] = {}
        """How each pass began. None if it was stopped within its first rows."""

    def open(self, index: int, begin: Callable[[int], P]) -> P:
        """End the latest pass, and `begin` another."""
        self.close()
        self.latest, self.due = None, index
        current = begin(index) if self._rewinds else self._begin_checked(index, begin)
        self.latest, self.due = current, index + 1
        return current

    def catch_up(self: "History[LocalPass]", index: int, begin: Callable[[int], LocalPass]) -> Iterator[int]:
        """Read the passes before `index`, for as long as they matter. It yields now and then, to show progress."""
        previous_digest = None
        for number in range(self.latest.index if self.latest and not self.latest.has_ended else self.due, index):
            earlier = self.latest
            if not earlier or earlier.index != number or earlier.is_broken:
                earlier = self.open(number, begin)
            first_digest = earlier.first_digest
            # A stream without set_epoch() may count its epochs at their end, so its first rows prove nothing.
            if hasattr(self._stream, "set_epoch") and not earlier.changes_stream:
                return
            yield from earlier.skip_to(sys.maxsize)
            if not earlier.changes_stream or first_digest == previous_digest:
                return
            previous_digest = first_digest

    def close(self) -> None:
        if self.latest:
            self.latest.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"latest": None}

    def _begin_checked(self, index: int, begin: Callable[[int], P]) -> P:
        known = self.first_digests
        known.pop(index - _REMEMBERED_PASSES, None)
        if index in known and known[index] is None:
            # The first rows of this pass were never seen. So begin it twice, and require the same rows both times.
            with closing(begin(index)) as trial:
                known[index] = trial.first_digest
        expected = known.setdefault(index, None)
        current = begin(index)
        if expected not in (None, current.first_digest):
            raise DataError(
                f"Pass {index} of the {type(self._stream).__name__} had to be read again, and began with other rows, "
                "so rows would be lost or repeated. Make __iter__ start from the beginning, with an order that depends "
                "only on set_epoch(), or build the stream and its loader anew and load a saved state. A stream that "
                "can be read only once needs samestep.prepare(DataLoader(stream)), or num_workers=0."
            )
        known[index] = current.first_digest
        return current


def _rows_of(stream: Any, new_seeds: Iterator[int | None]) -> Generator[Any, None, None]:
    """This calls `iter()` once and never `next()` after the end, because either may rewind a stream."""
    with _explaining_missing_worker():
        rows = iter(stream)
        for seed in new_seeds:
            if seed is not None:
                seed_generators(seed)
            try:
                row = next(rows)
            except StopIteration:
                return
            yield copied(row)


@contextmanager
def _explaining_missing_worker() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if error.obj is None and error.name in ("id", "num_workers", "seed", "dataset"):
            raise DataError(
                f"The stream may expect a DataLoader worker, but get_worker_info() is None here ({error}). Let it "
                "yield all rows in that case, or use samestep.prepare(DataLoader(stream, num_workers=...))."
            ) from error
        raise
