"""How the units of a pipeline lie in its files."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from samestep.sources import Layout, Visit
from samestep_adapters.datasets.formats.files import Files
from samestep_adapters.datasets.parts import Part


class DatasetLayout(Layout):
    """The units are those of some readers, one after another."""

    def __init__(self, leaves: list[Part]) -> None:
        self._leaves, self._starts = leaves, [0, *accumulate(leaf.units for leaf in leaves)]
        lists = [
            leaf.stored_files() if isinstance(leaf, Files) else leaf.storage and leaf.storage.stored_files()
            for leaf in leaves
        ]
        super().__init__([file for files in lists for file in files or ()] if all(lists) else None)

    def is_divisible(self, unit: int) -> bool:
        leaf, inner = self._leaf_of(unit)
        return isinstance(leaf, Files) and leaf.is_divisible(inner)

    def borders(self, unit: int) -> Sequence[int]:
        leaf, inner = self._leaf_of(unit)
        return leaf.borders(inner) if isinstance(leaf, Files) else ()

    def prefetch(self, visit: Visit, following: Visit | None = None) -> None:
        leaf, inner = self._leaf_of(visit.unit)
        if isinstance(leaf, Files):
            leaf.prefetch(visit._replace(unit=inner), lambda: self.prefetch(following) if following else None)

    def open_bytes(self) -> int:
        sample = self._leaves[:: -(-len(self._leaves) // 8)]
        return max(leaf.open_bytes() if isinstance(leaf, Files) else 0 for leaf in sample)

    def probe(self, unit: int) -> int:
        leaf, inner = self._leaf_of(unit)
        return leaf.storage.probe(inner) if leaf.storage else 0

    def locate(self, visit: Visit, number: int) -> tuple[str, int] | None:
        leaf, inner = self._leaf_of(visit.unit)
        if not isinstance(leaf, Files):
            return None
        before = leaf.rows_before(visit._replace(unit=inner))
        return None if before is None else (leaf.storage.name(inner), before + number)

    def format_1_units(self) -> list[Visit] | None:
        found = [leaf.format_1_units() if isinstance(leaf, Files) else None for leaf in self._leaves]
        if not any(found):
            return None
        return [
            visit._replace(unit=start + visit.unit)
            for leaf, start, visits in zip(self._leaves, self._starts, found, strict=False)
            for visit in visits or map(Visit, range(leaf.units))
        ]

    def _leaf_of(self, unit: int) -> tuple[Part, int]:
        number = bisect_right(self._starts, unit) - 1
        return self._leaves[number], unit - self._starts[number]
