"""The two shapes in which a loader sees data: rows by index, or units that are read from front to back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from samestep.order.arrays import Ints
from samestep.registry import Adapter
from samestep.rows import Rows
from samestep.rows.collate import collate
from samestep.rows.tables import as_list
from samestep.runtime.settings import Settings


class Source(ABC):
    """What indexed data and streams have in common."""

    pure: bool = False
    """True if reading runs no user code, draws no random number and is safe in threads. It is then not seeded."""
    recognises_itself: bool = False
    """True if `identity` and `matches` may run in the training process even where workers do the reading."""
    values_changed_since_format_1: bool = False
    """True if the release that saved states of format 1 read other values. Its digests are then not compared."""
    decodes: bool = False
    """True if `to_rows` decodes values, such as images. A stream's default batch is then made from those rows."""
    transforms: tuple[dict[str, Any], ...] = ()
    """The identity of each transform that the rows go through. Only `Transformed` sets it."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """A little JSON that tells this data from other data.

        It is saved in states and shown in errors, so it holds no credentials, and it stays the same when the data
        moves or a library is upgraded.
        """

    def matches(self, identity: dict[str, Any]) -> bool:
        """Whether a saved identity is this data's."""
        return identity == self.identity()

    def to_rows(self, table: pa.Table) -> list[Any]:
        """The rows of one of this source's tables, as a `collate_fn` expects them."""
        return as_list(table)


class Indexed(Source):
    """Data with a length, whose rows can be fetched in any order."""

    fetch_one: Callable[[int], Any] | None = None
    """Gives one row, where `fetch` gains nothing from many. Each row then gets a seed of its own."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: Ints) -> Rows:
        """The rows at `indices`, in that order."""

    def batch(self, indices: Ints) -> Any:
        """The batch of these rows when there is no `collate_fn`. Override it where there is a faster way."""
        return collate(self.fetch(indices))


class Piece(NamedTuple):
    """Some consecutive rows of a unit, perhaps none."""

    rows: Rows
    mark: Any = None
    """A little JSON from which `Stream.read` goes on with the piece after this one. None means: replay to get there."""


class Stream(Source):
    """Data of unknown length, made of units that can be opened alone."""

    units: int = 1
    shuffled: bool = False
    """True if the user had shuffled the stream, and that shuffle was left to samestep."""
    endless: bool = False
    """True if the user had made the stream repeat for ever, and the repeating was left to samestep."""
    marks_fit_any_size: bool = False
    """True if `read` can go on from a mark with another `size`. The good rows just before damage are then kept too."""

    @abstractmethod
    def read(self, unit: int, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        """The pieces of a unit: from its start if `mark` is None, else those after the piece that gave `mark`.

        A piece should cost about `size` rows of work. Where the pieces are cut must not depend on `mark`, because
        the random generators are seeded anew for each piece. Marks are saved in states: later releases must read
        them. Many units are open at once, and the iterator may be closed early.
        """

    @abstractmethod
    def unit_name(self, unit: int) -> str:
        """The unit as people know it, such as a file and its row groups. No credentials."""

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> "Stream":
        """The stream for one loader, with as many units. Override it to use the settings, or to keep things open.

        `name` is the source's name in that loader, and `round_rows` is how many rows it reads at a time.
        """
        return self

    def format_1_rows(self, dropped: bool) -> "Stream | None":
        """The same units with only the rows that format 1's release gave, or only those that it `dropped`.

        None if that release dropped no rows. A state of format 1 finishes its pass on the first, then reads the second.
        """
        return None

    def locate(self, unit: int, row: int, pass_index: int) -> tuple[str, int]:
        """Where people find the `row`-th row that a unit yields: a name, and a row number there."""
        return self.unit_name(unit), row

    def files(self) -> Sequence[tuple[str, str]]:
        """Each file's name relative to the data's folder, and a signature of its content such as its size."""
        return ()

    def first_rows(self) -> Rows:
        """A few rows for the ranks to compare, if the stream might be splitting itself by rank. The caller seeds."""
        return []

    def leading_rows(self, unit: int) -> Rows:
        """The first few rows of a unit, which show what the columns hold. The caller seeds."""
        pieces = iter(self.read(unit, None, size=1, pass_index=0))
        try:
            return next((piece.rows for piece in pieces if len(piece.rows)), [])
        finally:
            getattr(pieces, "close", lambda: None)()


class DataAdapter(Adapter, ABC):
    """Presents a library's data sets to `Loader`."""

    @abstractmethod
    def open(self, data: Any) -> Indexed | Stream: ...
