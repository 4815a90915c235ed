"""A stream's held-out rows lie in runs at the starts of extents. Training drops them, and validation reads them."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from samestep.errors import StateError
from samestep.sources import PIECE_BYTES, Layout, Piece, Stream, Trace, Visit
from samestep.state.rounds import Held, HeldRun

_PIECE_ROWS = 64


def without_held(stream: Stream, visit: Visit, held: Held, pieces: Iterator[Piece], mark: Any) -> Iterator[Piece]:
    """The `pieces` of a visit from a mark on, without the held rows."""
    given = held.rows if mark is not None else 0  # Where rows are counted, no piece before their end gets a mark.
    with closing(_closable(pieces)) as source:
        for piece in source:
            (rows, after, trace), count = piece, _held_count(stream, visit, held, piece, given)
            given += len(rows)
            if count and trace and trace.numbers is not None:
                trace = trace._replace(numbers=trace.numbers[count:])
            yield Piece(rows[count:] if count else rows, after if held.stored or given >= held.rows else None, trace)


def only_held(stream: Stream, run: HeldRun, pass_index: int = 0) -> Generator[Piece, None, None]:
    visit, given = Visit(run.unit or 0, run.start, run.stop, PIECE_BYTES), 0
    with closing(first_pieces(stream, visit, pass_index)) as pieces:
        for piece in pieces:
            count = _held_count(stream, visit, run.held, piece, given)
            given += len(piece.rows)
            yield Piece(piece.rows[:count])
            if count < len(piece.rows) or _is_past(run.held, piece.trace, given):
                return


def first_pieces(stream: Stream, visit: Visit, pass_index: int = 0) -> Generator[Piece, None, None]:
    return _closable(stream.visit(visit, None, size=_PIECE_ROWS, pass_index=pass_index))


class HeldRows(Stream):
    """The held-out rows of a stream, with a unit for each run."""

    def __init__(self, stream: Stream, runs: list[HeldRun]) -> None:
        self._stream, self._runs, self.units = stream, runs, len(runs)
        self.pure, self.decodes, self.transforms = stream.pure, stream.decodes, stream.transforms
        self.recognises_itself = True

    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        return only_held(self._stream, self._runs[unit])

    def identity(self) -> dict[str, Any]:
        return {"held-out rows": sum(run.held.rows for run in self._runs)}

    def unit_name(self, unit: int) -> str:
        run = self._runs[unit]
        return self._stream.unit_name(run.unit or 0) + f", from byte {run.start}" * bool(run.start)

    def layout(self) -> Layout:
        layout = Layout(None)
        layout.is_remote = self._stream.layout().is_remote
        return layout

    def to_rows(self, table: pa.Table) -> list[Any]:
        return self._stream.to_rows(table)


def _closable(pieces: Iterator[Piece]) -> Generator[Piece, None, None]:
    yield from pieces


def _is_past(held: Held, trace: Trace | None, given: int) -> bool:
    if held.stored is None:
        return given >= held.rows
    return trace is not None and (trace.first_number or 0) + trace.stored_rows >= held.stored


def _held_count(stream: Stream, visit: Visit, held: Held, piece: Piece, given: int) -> int:
    """How many of a piece's first rows are held out, after the extent has `given` so many."""
    rows, _, trace = piece
    if held.stored is None:
        return min(max(held.rows - given, 0), len(rows))
    if trace and trace.numbers is not None:
        return int(trace.numbers.searchsorted(held.stored))
    if not len(rows) or (trace and (trace.first_number or 0) >= held.stored):
        return 0
    raise StateError(
        f"The maps of {stream.unit_name(visit.unit)} no longer tell which stored row a row comes from, so its held-out "
        "rows might be trained on. Put the maps back as they were, or keep the number of rows in each batch."
    )
