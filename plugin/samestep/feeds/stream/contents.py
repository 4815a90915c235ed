"""The rows of a round that this rank holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samestep.order.arrays import Ints
from samestep.order.packing import Segments
from samestep.rows import Rows
from samestep.rows.spans import Spans, spans_of
from samestep.rows.tables import take


@dataclass
class Content:
    """A round's plan, and the rows of it that this rank holds."""

    segments: Segments
    """Their `rows` count through the blocks of all lanes."""
    held: Ints
    """For each segment, its row in `rows`, or -1 if another rank has it."""
    rows: Rows

    def from_cell(self, cell: int) -> "Content":
        """What is left from a cell on. Where that is little, it is copied, so that the rest can be freed."""
        first = self.segments.cells.searchsorted(cell)
        held = self.held[first:].copy()
        kept = np.unique(held[held >= 0])
        if 4 * len(kept) >= len(self.rows):
            return self
        held[held >= 0] = kept.searchsorted(held[held >= 0])
        segments = Segments(*(values[first:] for values in self.segments))
        return Content(segments, held, take(self.rows, kept) if len(kept) else [])

    @cached_property
    def documents(self) -> dict[str, Spans]:
        """When packing, the columns of `rows`."""
        table: Any = self.rows
        # A block of empty documents lacks the other columns, and has nulls there.
        filled = {
            name: table[name].fill_null([]) if table[name].null_count else table[name] for name in table.column_names
        }
        return {name: spans for name, column in filled.items() if (spans := spans_of(column))}
