"""The parts that a pipeline is rebuilt from: readers of files, and steps over them.

A part gives its rows in pieces. Each piece has a mark, from which reading can go on without redoing the work before it.
Marks are saved in states, so their shapes are fixed. They hold nothing of `datasets`' own state, which loses rows.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.sources import Piece, Visit
from samestep_adapters.datasets.storage import Storage


class Format1(enum.Enum):
    """How the pass goes on that was under way in a state of format 1, whose release read some files differently."""

    ROWS = enum.auto()
    """The rows that it gave."""
    ROWS_AND_VALUES = enum.auto()
    """Also with the values that it gave, because a map or filter might make other rows of other values."""
    LOST_ROWS = enum.auto()
    """The rows that it lost: those of a CSV file that hold only words such as NA."""


class Part(ABC):
    """A source of rows, or a step over other parts."""

    units: int = 1
    children: Sequence["Part"] = ()
    label: str = ""
    """What this part adds to the stream's identity."""
    runs_user_code: bool = False
    repeats_rows: bool = False
    may_split_by_rank: bool = False
    values_changed_since_format_1: bool = False
    storage: Storage | None = None

    @abstractmethod
    def read(self, visit: Visit, mark: Any, size: int, seed: int) -> Iterator[Piece]:
        """The pieces after `mark`. Before a part runs user code, it seeds the generators from `seed` and its place."""

    def leaves(self) -> "list[Part] | None":
        """The readers whose units, one after another, are this part's. None if it joins or reorders their rows."""
        return None

    def name(self, unit: int) -> str:
        return self.children[0].name(unit)

    def files(self) -> Sequence[tuple[str, str]]:
        return self.storage.files() if self.storage else ()

    def walk(self) -> Iterator["Part"]:
        """This part, then all beneath it."""
        yield self
        for child in self.children:
            yield from child.walk()
