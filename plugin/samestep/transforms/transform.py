"""What a transform implements, and the one wrapper that puts it on any source."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from samestep.errors import Damaged, DataError
from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.rows import Rows
from samestep.runtime.settings import Settings
from samestep.sources import Layout, Piece, Stream, Trace, Visit
from samestep.sources.opening import open_stream


class Transform(ABC):
    """Rows in, rows out. It runs where the source is read, before shuffling and packing."""

    pure = True
    """False if it runs user code or draws random numbers. The global generators are then seeded for it."""
    keeps_columns = False
    """True if its tables have the source's columns, so that the source can still decode them."""
    reads_other_columns = True
    """False if it needs only the text or the ids. A config that packs then reads no other column."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """A little JSON that tells this transform from others. A state with another identity is refused.

        It is empty if no row is changed. It has the entry "tokenizer" if the rows need no more tokenizing.
        """

    @abstractmethod
    def apply(self, rows: Rows) -> Rows:
        """Any number of rows for these. Each row's result must not depend on the others. May raise `BadRow`."""

    def traced(self, rows: Rows) -> tuple[Rows, Ints | None]:
        """`apply`, and the place among `rows` of each result. Override it to leave out rows under a revision."""
        return self.apply(rows), None

    def for_pass(self, seed: int) -> "Transform":
        """The transform for one pass. One that draws only from this seed and its rows can stay `pure`."""
        return self


class BadRow(Exception):
    """A transform cannot take the row with this number. `problem` goes on from the words "A row of FILE"."""

    def __init__(self, number: int, problem: str, *, damaged: bool) -> None:
        self.number, self.problem, self.damaged = number, problem, damaged


class Transformed(Stream):
    """`data` through a transform. It has the units and the marks of `data`, so it is split and resumed alike."""

    def __init__(self, data: Any, transform: Transform) -> None:
        self.transform, self._seed = transform, 0
        self._use(open_stream(data))

    @property
    def source(self) -> Stream:
        return self._source

    @property
    def values_changed_since_format_1(self) -> bool:  # type: ignore[override]
        return self._source.values_changed_since_format_1

    def identity(self) -> dict[str, Any]:
        return self._source.identity()

    def matches(self, identity: dict[str, Any]) -> bool:
        return self._source.matches(identity)

    def continues(self, identity: dict[str, Any]) -> bool:
        return self._source.continues(identity)

    def go_on_from(self, identity: dict[str, Any]) -> None:
        self._source.go_on_from(identity)

    def held_out(self) -> Stream | None:
        held = self._source.held_out()
        return None if held is None else copy.copy(self)._use(open_stream(held))

    def untransformed(self) -> Stream:
        return self._source.untransformed()

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        return self.visit(Visit(unit), mark, size=size, pass_index=pass_index)

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        transform = self.transform.for_pass(key(self._seed, "transform", len(self.transforms), pass_index))
        for piece in self._source.visit(visit, mark, size=size, pass_index=pass_index):
            rows = piece.rows
            if self._source.decodes and not self.decodes and len(rows):
                rows = self._source.to_rows(rows)
            try:
                changed = transform.traced(rows) if len(rows) else (rows, None)
            except BadRow as bad:
                if bad.number:
                    yield _traced(*transform.traced(rows[: bad.number]), None, piece.trace_of(0, bad.number))
                raise (Damaged if bad.damaged else DataError)(
                    f"A row of {self.unit_name(visit.unit)} {bad.problem}"
                ) from None
            yield _traced(*changed, piece.mark, piece.trace)

    def layout(self) -> Layout:
        return self._source.layout()

    def to_rows(self, table: pa.Table) -> list[Any]:
        return self._source.to_rows(table) if self.transform.keeps_columns else super().to_rows(table)

    def unit_name(self, unit: int) -> str:
        return self._source.unit_name(unit)

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> Stream:
        stream = copy.copy(self)
        stream._seed = settings.seed
        return stream._use(self._source.for_loader(settings, name, round_rows))

    def view(self) -> dict[str, Any] | None:
        return self._source.view()

    def continued(self, view: dict[str, Any]) -> Stream:
        return copy.copy(self)._use(self._source.continued(view))

    def pins(self) -> dict[str, str]:
        return self._source.pins()

    def pinned(self, pins: dict[str, str]) -> Stream:
        source = self._source.pinned(pins)
        return self if source is self._source else copy.copy(self)._use(source)

    def format_1_rows(self, dropped: bool) -> Stream | None:
        source = self._source.format_1_rows(dropped)
        return None if source is None else copy.copy(self)._use(source)

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        return self._source.locate(unit, row, pass_index)

    def files(self) -> Sequence[tuple[str, str]]:
        return self._source.files()

    def first_rows(self) -> Rows:
        return self._source.first_rows()

    def _use(self, source: Stream) -> Self:
        self._source, self.pure = source, source.pure and self.transform.pure
        self.units, self.shuffled, self.endless = source.units, source.shuffled, source.endless
        self.marks_fit_any_size, self.recognises_itself = source.marks_fit_any_size, source.recognises_itself
        self.decodes = source.decodes and self.transform.keeps_columns
        self.transforms = (*source.transforms, *filter(None, [self.transform.for_pass(self._seed).identity()]))
        return self


def _traced(rows: Rows, places: Ints | None, mark: Any, trace: Trace | None) -> Piece:
    """The stored rows' numbers hold only if each has given one row, or if the results' `places` are known."""
    if trace and trace.numbers is not None and places is not None:
        return Piece(rows, mark, trace._replace(numbers=trace.numbers[places]))
    is_resized = trace and trace.numbers is not None and len(trace.numbers) != len(rows)
    return Piece(rows, mark, trace._replace(numbers=None) if trace and is_resized else trace)
