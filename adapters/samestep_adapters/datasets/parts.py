"""The parts that a pipeline is rebuilt from. Each can go on from a mark without redoing the work before it.

Marks are saved in states, so their shapes are fixed. They hold nothing of `datasets`' own state, which loses rows.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from samestep.errors import DataError
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.tables import concat
from samestep.runtime.faults import is_damage
from samestep.runtime.progress import catching_up
from samestep.runtime.seeding import seed_generators
from samestep.sources import Piece
from samestep_adapters.datasets.salvage import changed_until_damage, salvaged


class Part(ABC):
    """A source of rows, or a step over other parts."""

    units: int = 1
    children: Sequence["Part"] = ()
    label: str = ""
    """What this part adds to the stream's identity."""
    runs_user_code: bool = False
    may_split_by_rank: bool = False
    values_changed_since_format_1: bool = False

    @abstractmethod
    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        """The pieces after `mark`. Whoever runs user code first seeds the generators from `seed` and the place."""

    def name(self, unit: int) -> str:
        return self.children[0].name(unit)

    def locate(self, unit: int, row: int) -> tuple[str, int]:
        """A name and a row number there. Only a part that keeps its rows in place can say more than the unit."""
        return self.name(unit), row

    def files(self) -> Sequence[tuple[str, str]]:
        return ()

    def walk(self) -> Iterator["Part"]:
        """This part, then all beneath it."""
        yield self
        for child in self.children:
            yield from child.walk()


def compact(runs: Sequence[Rows]) -> Rows:
    """Many short runs as one. A table of one chunk per row would slow down all that follows."""
    rows = concat(runs)
    return rows if isinstance(rows, list) else rows.combine_chunks()


def counted(runs: Iterable[Rows], mark: int | None) -> Iterator[Piece]:
    """Pieces of what can only be read from its start. The mark is a count of rows."""
    count = 0
    with catching_up(mark or 0, " rows") as report:
        for rows in runs:
            start, count = count, count + len(rows)
            report(count)
            if count > (mark or 0):
                yield Piece(rows[max((mark or 0) - start, 0) :], count)


@contextmanager
def never_skipped(step: str) -> Iterator[None]:
    """Keeps `skip_bad_units` from ending a unit whose rest holds good rows from other places."""
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise DataError(
            f"{type(error).__name__}: {error}\nskip_bad_units cannot leave this out: {step} puts good rows from "
            "elsewhere into the same unit, and they would be lost too. Repair the file, or do without that step."
        ) from None


class Cursor:
    """Takes any number of rows from a reader's pieces. Its mark is the reader's, and the rows taken since."""

    def __init__(self, read: Callable[[Any], Iterator[Piece]], mark: Any) -> None:
        self._before: Any = mark[0] if mark else None
        self._used: int = mark[1] if mark else 0
        self._pieces = read(self._before)
        self._piece: Piece | None = None

    @property
    def mark(self) -> list[Any]:
        return [self._before, self._used]

    def has_rows(self) -> bool:
        while self._piece is None:
            if (piece := next(self._pieces, None)) is None:
                return False
            self._piece = piece
            self._advance(piece, 0)
        return True

    def take(self, count: int | None, *, whole_pieces: bool = False) -> Rows:
        """The next `count` rows, or all for None. With `whole_pieces` the last piece is not cut."""
        return concat(list(self.runs(count, whole_pieces=whole_pieces)))

    def runs(self, count: int | None, *, whole_pieces: bool = False) -> Iterator[Rows]:
        """What `take` gives, piece by piece."""
        while (count is None or count > 0) and self.has_rows():
            assert self._piece is not None
            rows = self._piece.rows[self._used : None if count is None or whole_pieces else self._used + count]
            self._advance(self._piece, len(rows))
            yield rows
            count = None if count is None else count - len(rows)

    def _advance(self, piece: Piece, count: int) -> None:
        self._used += count
        if self._used >= len(piece.rows):
            self._before, self._used, self._piece = piece.mark, self._used - len(piece.rows), None


def cursor_over(part: Part, unit: int, mark: Any, size: int, seed: int) -> Cursor:
    return Cursor(lambda inner: part.read(unit, inner, size, seed), mark)


def cut(read: Callable[[Any], Iterator[Piece]], mark: Any, size: int) -> Iterator[Piece]:
    """A reader's rows in pieces of exactly `size`, but for the last."""
    cursor = Cursor(read, mark)
    for runs in _gathered(lambda: cursor.runs(size)):
        if not len(rows := concat(runs)):
            return
        yield Piece(rows, cursor.mark)


def _gathered(next_items: Callable[[], Iterable[Any]]) -> Iterator[list[Any]]:
    """One list for each call of `next_items`, until one is empty. Damage is raised after the items before it."""
    while True:
        items: list[Any] = []
        try:
            items.extend(next_items())
        except Exception as error:
            if items and is_damage(error):
                yield items
            raise
        if not items:
            return
        yield items


class Concatenated(Part):
    """The units of several parts, one after another."""

    def __init__(self, children: Sequence[Part]) -> None:
        self.children, self.label = children, "concatenate"
        self._starts = [0, *itertools.accumulate(child.units for child in children)]
        self.units = self._starts[-1]

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        child, inner = self._child_of(unit)
        return child.read(inner, mark, size, seed)

    def name(self, unit: int) -> str:
        child, inner = self._child_of(unit)
        return child.name(inner)

    def locate(self, unit: int, row: int) -> tuple[str, int]:
        child, inner = self._child_of(unit)
        return child.locate(inner, row)

    def _child_of(self, unit: int) -> tuple[Part, int]:
        index = bisect.bisect_right(self._starts, unit) - 1
        return self.children[index], unit - self._starts[index]


class Repeated(Part):
    """A part's units several times over."""

    def __init__(self, child: Part, times: int) -> None:
        self.children, self.label, self.units = [child], f"repeat({times})", child.units * max(times, 0)

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return self.children[0].read(unit % self.children[0].units, mark, size, seed)

    def name(self, unit: int) -> str:
        return self.children[0].name(unit % self.children[0].units)


class Joined(Part):
    """All units of a part as one, once or without end."""

    def __init__(self, child: Part, *, endless: bool = False) -> None:
        self.children, self.label, self._endless = [child], "repeat(None)" if endless else "", endless

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        child = self.children[0]
        place, inner = mark or (0, None)
        last_with_rows = place
        while child.units and place <= (last_with_rows + child.units if self._endless else child.units - 1):
            is_last = place == child.units - 1 and not self._endless
            with nullcontext() if is_last else never_skipped("a step that needs the rows in order, such as take(),"):
                for rows, after in child.read(place % child.units, inner, size, key(seed, place)):
                    last_with_rows = place if len(rows) else last_with_rows
                    yield Piece(rows, [place, after])
            place, inner = place + 1, None

    def name(self, unit: int) -> str:
        child = self.children[0]
        if child.units < 2:
            return child.name(0) if child.units else "an empty data set"
        return f"{child.name(0)} to {child.name(child.units - 1)}"


class Sliced(Part):
    """The rows of one unit from `start` to `stop`."""

    def __init__(self, child: Part, start: int, stop: int | None) -> None:
        self.children, self._start, self._stop = [child], start, stop
        self.label = f"skip({start})" if stop is None else f"take({stop})"

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        count, inner = mark or (0, None)
        pieces = self.children[0].read(0, inner, min(size, self._stop or size), seed)
        while (self._stop is None or count < self._stop) and (piece := next(pieces, None)):
            rows = piece.rows[max(self._start - count, 0) : None if self._stop is None else self._stop - count]
            count += len(piece.rows)
            yield Piece(rows, [count, piece.mark])


class Emptied(Part):
    """A part's units without their rows."""

    def __init__(self, child: Part) -> None:
        self.children, self.units = [child], child.units

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return iter(())


class Changed(Part):
    """Rows changed by a function that runs no user code and leaves the marks as they are."""

    def __init__(self, child: Part, change: Callable[[Rows], Rows]) -> None:
        self.children, self.units, self._change = [child], child.units, change

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        def changed(inner: Any) -> Iterator[Piece]:
            for rows, after in self.children[0].read(unit, inner, size, seed):
                yield Piece(changed_until_damage(self._change, rows) if len(rows) else [], after)

        return salvaged(changed, mark)

    def locate(self, unit: int, row: int) -> tuple[str, int]:
        return self.children[0].locate(unit, row)


@dataclass
class Mapped(Part):
    """A `map` or `filter`. `run` gets whole batches of a unit's rows, and the index of the first of them."""

    child: Part
    run: Callable[[Rows, int], Rows]
    batch_size: int | None
    label: str

    def __post_init__(self) -> None:
        self.children, self.units = [self.child], self.child.units
        self.runs_user_code, self.may_split_by_rank = True, self.label.startswith("filter")

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return salvaged(lambda inner: self._mapped(unit, inner, size, seed), mark)

    def _mapped(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        count, inner = mark or (0, None)
        for rows, after in self._batches(unit, inner, size, key(seed, "input")):
            seed_generators(key(seed, count))
            result = self.run(rows, count) if len(rows) else []
            count += len(rows)
            yield Piece(result, [count, after])

    def locate(self, unit: int, row: int) -> tuple[str, int]:
        return self.child.locate(unit, row) if self.label == "map" else super().locate(unit, row)

    def _batches(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        if self.batch_size == 1:
            return self.child.read(unit, mark, size, seed)
        rows = max(size // self.batch_size, 1) * self.batch_size if self.batch_size else 1 << 62
        return cut(lambda inner: self.child.read(unit, inner, rows if self.batch_size else size, seed), mark, rows)


@dataclass
class Replayed(Part):
    """Units that can only be read from their start, such as a generator's. `start` opens one: rows or tables."""

    start: Callable[[int, int, int], Iterator[Any]]
    shard_name: Callable[[int], str]
    gives_tables: bool
    units: int
    label: str
    runs_user_code: bool = True
    may_split_by_rank: bool = True
    children: Sequence[Part] = ()
    stored: Sequence[tuple[str, str]] = ()

    def files(self) -> Sequence[tuple[str, str]]:
        return self.stored

    def read(self, unit: int, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return cut(lambda inner: counted(self._runs(unit, size, seed), inner), mark, size)

    def name(self, unit: int) -> str:
        return self.shard_name(unit)

    def _runs(self, unit: int, size: int, seed: int) -> Iterator[Rows]:
        items = self.start(unit, size, key(seed, "input"))
        numbers = itertools.count()

        def next_run() -> Iterable[Any]:
            if self.runs_user_code:
                seed_generators(key(seed, next(numbers)))
            return itertools.islice(items, 1 if self.gives_tables else size)

        for run in _gathered(next_run):
            yield run[0] if self.gives_tables else run
