"""Keeps a table's loss masks, which Trainer would remove because the model does not take them."""

from typing import Any

from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.sources import Indexed
from samestep.sources.opening import open_data


class WithMasks(Indexed):
    """A table with its mask columns. Its identity leaves them out, so a state saved without them still fits."""

    def __init__(self, masked: Any, bare: Any) -> None:
        rows, known = open_data(masked), open_data(bare)
        assert isinstance(rows, Indexed)
        self._rows, self._known = rows, known
        self.pure, self.fetch_one = rows.pure, rows.fetch_one

    def __len__(self) -> int:
        return len(self._rows)

    def identity(self) -> dict[str, Any]:
        return self._known.identity()

    def matches(self, identity: dict[str, Any]) -> bool:
        return self._known.matches(identity)

    def fetch(self, indices: Ints) -> Rows:
        return self._rows.fetch(indices)

    def to_rows(self, table: Any) -> list[Any]:
        return self._rows.to_rows(table)
