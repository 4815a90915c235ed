"""Indexed data as a stream, for packing and mixing."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from samestep.errors import StateError
from samestep.order.arrays import Ints
from samestep.order.keys import key
from samestep.order.legs import Leg, rows_in_pass
from samestep.rows.sizes import value_bytes
from samestep.rows.tables import concat
from samestep.runtime.settings import Settings
from samestep.sources import Indexed, Piece, Source, Stream, Trace, Visit
from samestep.sources.held_rows import holding_out
from samestep.state.envelope import validated
from samestep.state.loader import StretchView

_FIRST_FETCH_ROWS = 8


class _Stretch(NamedTuple):
    """Some places of a permutation. Its rows are counted from the data's row `first_row`."""

    places: range
    legs: list[Leg]
    first_row: int


class IndexedAsStream(Stream):
    """Each unit is a stretch of the pass's permutation. Rows that a revision adds have a permutation of their own."""

    def __init__(self, source: Indexed, view: StretchView | None = None) -> None:
        self._source, self._view = source, view or StretchView(legs=[(0, len(source), None)])
        self.pure, self.marks_fit_any_size = source.pure, True
        self.recognises_itself = source.recognises_itself
        self.values_changed_since_format_1 = source.values_changed_since_format_1
        legs = [Leg(*leg) for leg in self._view.legs]
        self._stretches = [_Stretch(places, legs, 0) for places in _cut(self._view.first, legs[-1].rows)]
        for before, after in pairwise([legs[-1].rows, *self._view.grown]):
            added = [Leg(0, after - before, legs[-1].seed)]
            self._stretches += [_Stretch(places, added, before) for places in _cut(0, after - before)]
        self.units = len(self._stretches)

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> Stream:
        seed = key(settings.seed, name) if settings.shuffle else None
        source = holding_out(self._source, settings.holdout_of(name))
        return IndexedAsStream(source, StretchView(legs=[(0, len(source), seed)]))

    def view(self) -> dict[str, Any]:
        # Some JSON tools round numbers as large as a seed.
        return self._view.model_dump(mode="json") | {
            "legs": [[*leg[:2], leg[2] and str(leg[2])] for leg in self._view.legs]
        }

    def continued(self, view: dict[str, Any]) -> Stream:
        saved, length = validated(StretchView, view, "The state"), len(self._source)
        if (longest := max([*(rows for _, rows, _ in saved.legs), *saved.grown])) > length:
            raise StateError(f"The state is damaged: it has {longest} rows of {length}. Use another checkpoint.")
        added = [length] if length > longest else []
        return IndexedAsStream(self._source, saved.model_copy(update={"grown": [*saved.grown, *added]}))

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        return self.visit(Visit(unit), mark, size=size, pass_index=pass_index)

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        done, length = mark or (visit.origin[1] if visit.origin else 0), len(self._stretches[visit.unit].places)
        while done < length:
            numbers = np.arange(done, min(done + size, length))
            indices = self._rows(visit.unit, numbers, pass_index)
            rows = self._source.fetch(indices[: _FIRST_FETCH_ROWS if visit.piece_bytes else None])
            if visit.piece_bytes:  # The first few rows tell how many more fit.
                fitting = visit.piece_bytes * len(rows) // max(value_bytes(rows), 1)
                if len(more := indices[len(rows) : fitting]):
                    rows = concat([rows, self._source.fetch(more)])
            trace = Trace(len(rows), None, numbers[: len(rows)], done, [None, done])
            yield Piece(rows, done := done + len(rows), trace)

    def unit_name(self, unit: int) -> str:
        return f"part {unit} of the data set"

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        return "", int(self._source.stored_rows(self._rows(unit, np.array([row]), pass_index))[0])

    def identity(self) -> dict[str, Any]:
        return self._source.identity()

    def matches(self, identity: dict[str, Any]) -> bool:
        return self._source.matches(identity)

    def continues(self, identity: dict[str, Any]) -> bool:
        return self._source.continues(identity)

    def go_on_from(self, identity: dict[str, Any]) -> None:
        self._source.go_on_from(identity)

    def held_out(self) -> Source | None:
        return self._source.held_out()

    def to_rows(self, table: pa.Table) -> list[Any]:
        return self._source.to_rows(table)

    def _rows(self, unit: int, numbers: Ints, pass_index: int) -> Ints:
        places, legs, first_row = self._stretches[unit]
        return first_row + rows_in_pass(places.start + numbers, legs, pass_index)


def _cut(start: int, stop: int) -> list[range]:
    count = min(-(-(stop - start) // 256), 1024)
    return [range(*(start + n * (stop - start) // count for n in (unit, unit + 1))) for unit in range(count)]
