"""Parts that join, repeat, slice or change other parts, and keep the order of their rows."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.order.keys import key
from samestep.rows import Rows
from samestep.rows.sizes import value_bytes
from samestep.runtime.seeding import seed_generators
from samestep.sources import Piece, Trace, Visit
from samestep_adapters.datasets.parts import Part
from samestep_adapters.datasets.parts.pieces import counted, cut, gathered, never_skipped
from samestep_adapters.datasets.parts.salvage import CutShort, changed_until_damage, salvaged
from samestep_adapters.datasets.parts.traces import numbered, trace_after
from samestep_adapters.datasets.storage import Storage

_PIECE_FILES = 8


class Concatenated(Part):
    """The units of several parts, one after another."""

    def __init__(self, children: Sequence[Part]) -> None:
        self.children, self.label = children, "concatenate"
        self._starts = [0, *itertools.accumulate(child.units for child in children)]
        self.units = self._starts[-1]

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        child, inner = self._child_of(visit.unit)
        return child.read(visit._replace(unit=inner), mark, size, seed)

    def leaves(self) -> list[Part] | None:
        found = [child.leaves() for child in self.children]
        return None if None in found else [leaf for each in found for leaf in each or ()]

    def name(self, unit: int) -> str:
        child, inner = self._child_of(unit)
        return child.name(inner)

    def _child_of(self, unit: int) -> tuple[Part, int]:
        index = bisect.bisect_right(self._starts, unit) - 1
        return self.children[index], unit - self._starts[index]


class Repeated(Part):
    """A part's units several times over."""

    def __init__(self, child: Part, times: int) -> None:
        self.children, self.label, self.units = [child], f"repeat({times})", child.units * max(times, 0)
        self.repeats_rows = times > 1

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return self.children[0].read(visit._replace(unit=visit.unit % self.children[0].units), mark, size, seed)

    def leaves(self) -> list[Part] | None:
        leaves = self.children[0].leaves()
        return leaves and leaves * (self.units // max(self.children[0].units, 1))

    def name(self, unit: int) -> str:
        return self.children[0].name(unit % self.children[0].units)


class Joined(Part):
    """All units of a part as one, once or without end."""

    def __init__(self, child: Part, *, endless: bool = False) -> None:
        self.children, self.label, self._endless = [child], "repeat(None)" if endless else "", endless
        self.repeats_rows = endless

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        child = self.children[0]
        place, inner = mark or (0, None)
        last_with_rows = place
        while child.units and place <= (last_with_rows + child.units if self._endless else child.units - 1):
            is_last = place == child.units - 1 and not self._endless
            with nullcontext() if is_last else never_skipped("a step that needs the rows in order, such as take(),"):
                for rows, after, _ in child.read(
                    visit._replace(unit=place % child.units), inner, size, key(seed, place)
                ):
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

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        count, inner = mark or (0, None)
        pieces = self.children[0].read(visit, inner, min(size, self._stop or size), seed)
        while (self._stop is None or count < self._stop) and (piece := next(pieces, None)):
            rows = piece.rows[max(self._start - count, 0) : None if self._stop is None else self._stop - count]
            count += len(piece.rows)
            yield Piece(rows, [count, piece.mark])


class Emptied(Part):
    """A part's units without their rows."""

    def __init__(self, child: Part) -> None:
        self.children, self.units = [child], child.units

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return iter(())

    def leaves(self) -> list[Part] | None:
        return self.children[0].leaves()


class Changed(Part):
    """Rows changed by a function that runs no user code and leaves the marks as they are."""

    def __init__(self, child: Part, change: Callable[[Rows], Rows]) -> None:
        self.children, self.units, self._change = [child], child.units, change

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        def changed(inner: Any) -> Iterator[Piece]:
            for piece in self.children[0].read(visit, inner, size, seed):
                try:
                    yield piece._replace(rows=changed_until_damage(self._change, piece.rows) if len(piece.rows) else [])
                except CutShort as cut_short:
                    cut_short.trace = piece.trace_of(0, len(cut_short.rows))
                    raise

        return salvaged(changed, mark)

    def leaves(self) -> list[Part] | None:
        return self.children[0].leaves()


@dataclass
class Mapped(Part):
    """A `map` or `filter`. `run` gets whole batches of a unit's rows, and the index of the first of them.

    A filter adds its verdicts to the list that `run` gets.
    """

    child: Part
    run: Callable[[Rows, int, list[Any]], Rows]
    batch_size: int | None
    label: str

    def __post_init__(self) -> None:
        self.children, self.units = [self.child], self.child.units
        self.runs_user_code, self.may_split_by_rank = True, self.label.startswith("filter")

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        return salvaged(lambda inner: self._mapped(visit, inner, size, seed), mark)

    def leaves(self) -> list[Part] | None:
        return self.child.leaves()

    def _mapped(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        count, inner = mark or (0, None)
        for rows, after, trace in self._batches(visit, inner, size, key(seed, "input")):
            # A revision reads from the middle again, and so has another count.
            is_numbered = visit.piece_bytes and trace and trace.numbers is not None
            seed_generators(key(seed, trace.first_number or 0) if trace and is_numbered else key(seed, count))
            verdicts: list[Any] = []
            try:
                result = self.run(rows, count, verdicts) if len(rows) else []
            except CutShort as cut_short:
                good = np.flatnonzero(verdicts) if self.label.startswith("filter") else np.arange(len(cut_short.rows))
                is_known = self.batch_size == 1 or self.label.startswith("filter")
                cut_short.trace = trace_after(trace, len(cut_short.rows), good if is_known else None)
                raise
            count += len(rows)
            kept = np.flatnonzero(verdicts) if len(verdicts) == len(rows) or not len(result) else None
            yield Piece(result, [count, after], trace_after(trace, len(result), kept))

    def _batches(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        if self.batch_size == 1:
            return self.child.read(visit, mark, size, seed)
        rows = max(size // self.batch_size, 1) * self.batch_size if self.batch_size else 1 << 62
        return cut(lambda inner: self.child.read(visit, inner, rows if self.batch_size else size, seed), mark, rows)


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
    storage: Storage | None = None
    gives_paths: bool = False
    """True if the rows name files that a later step loads. The length of those names must not decide the order."""

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        if self.gives_paths and visit.piece_bytes:
            visit, size = visit._replace(piece_bytes=None), min(size, _PIECE_FILES)

        def stored(inner: Any) -> Iterator[Piece]:
            pieces = cut(lambda count: counted(self._runs(visit, size, seed), count), inner, size, visit.piece_bytes)
            return (each._replace(trace=Trace(len(each.rows))) for each in pieces) if self.gives_paths else pieces

        return stored(mark) if self.children else numbered(stored, visit, mark)

    def leaves(self) -> list[Part] | None:
        return None if self.children else [self]

    def name(self, unit: int) -> str:
        return self.shard_name(unit)

    def _runs(self, visit: Visit, size: int, seed: int) -> Iterator[Rows]:
        items = self.start(visit.unit, size, key(seed, "input"))
        numbers, wanted = itertools.count(), 1 if visit.piece_bytes or self.gives_tables else size

        def next_run() -> Iterable[Any]:
            if self.runs_user_code:
                seed_generators(key(seed, next(numbers)))
            return itertools.islice(items, wanted)

        for run in gathered(next_run):
            if visit.piece_bytes and not self.gives_tables:  # The last row tells how many fit.
                wanted = min(visit.piece_bytes // (value_bytes(run[-1:]) + 1) + 1, size)
            yield run[0] if self.gives_tables else run
