"""A source's `filters`, for any format."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.rows import Rows
from samestep.rows.filters import Filters
from samestep.rows.tables import take
from samestep.sources import Piece, Visit
from samestep_adapters.datasets.parts import Part
from samestep_adapters.datasets.parts.traces import trace_after


class Filtered(Part):
    """The rows that pass, without the columns that were read for the filters alone. The marks stay as they are."""

    def __init__(self, child: Part, filters: Filters, dropped: list[str]) -> None:
        self.children, self.units, self._filters, self._dropped = [child], child.units, filters, dropped

    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        for rows, after, trace in self.children[0].read(visit, mark, size, seed):
            kept = np.flatnonzero(self._filters.verdicts(rows) if len(rows) else [])
            rows = self._without_dropped(rows) if len(kept) else []
            yield Piece(
                rows if len(kept) == len(rows) else take(rows, kept), after, trace_after(trace, len(kept), kept)
            )

    def leaves(self) -> list[Part] | None:
        return self.children[0].leaves()

    def _without_dropped(self, rows: Rows) -> Rows:
        if not self._dropped:
            return rows
        if isinstance(rows, list):
            return [{name: value for name, value in row.items() if name not in self._dropped} for row in rows]
        return rows.drop_columns(self._dropped)
