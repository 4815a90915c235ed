"""Keeps a table's loss masks, which Trainer removes as unused columns, and which the table's format may hide."""

from typing import Any

from samestep.order.arrays import Ints
from samestep.rows import Rows
from samestep.rows.labels import MASKS
from samestep.sources import Indexed
from samestep.sources.opening import open_data


def shown_columns(table: Any) -> list[str]:
    """The columns in the rows of a `datasets.Dataset`. For one with a transform, all of them."""
    form = table.format
    return list(table.column_names if form["output_all_columns"] or form["type"] == "custom" else form["columns"])


def with_masks(table: Any, bare: Any) -> Any | None:
    """`bare` with the masks of `table` that its rows lack. None if they lack none."""
    shown = shown_columns(bare)
    if not (masks := [name for name in MASKS if name in table.column_names and name not in shown]):
        return None
    table, form = table.select_columns(list(dict.fromkeys([*bare.column_names, *masks]))), table.format
    if set(masks) <= set(shown_columns(table)):
        return table
    return table.with_format(form["type"], [*shown, *masks], **form["format_kwargs"])


class WithMasks(Indexed):
    """A table with its mask columns. Its identity leaves them out, so a state saved without them still fits."""

    values_changed_since_format_1 = True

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
